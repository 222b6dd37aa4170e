# @package _global_
preset: cartpole/sac
total_steps: 100_000
net:
  hidden: [64, 64]
agent:
  rollout_steps: 16
  replay_ratio: 0.25
  batch_size: 128
  n_step: 5
  gamma: 0.995  # At 0.99, the greedy policy of some seeds lets the cart drift off the track.
  tau: 0.02
  target_entropy: 0.55
  temperature: 0.2
  learning_rate: 2e-3
  learning_rate_schedule: linear
  normalize_observations: true
eval:
  num_envs: 20
