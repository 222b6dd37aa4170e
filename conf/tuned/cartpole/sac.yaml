# @package _global_
# With fewer steps, or shorter returns, some seeds' greedy policies let the cart drift off the track.
preset: cartpole/sac
total_steps: 300_000
vec:
  num_envs: 16
net:
  hidden: [64, 64]
agent:
  rollout_steps: 16
  replay_ratio: 0.0625
  batch_size: 128
  n_step: 16
  gamma: 0.995
  tau: 0.02
  target_entropy: 0.55
  temperature: 0.2
  learning_rate: 2e-3
  learning_rate_schedule: linear
  normalize_observations: true
eval:
  num_envs: 20
