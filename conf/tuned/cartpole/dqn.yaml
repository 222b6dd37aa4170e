# @package _global_
# With fewer steps, or shorter returns, about one seed in twenty lets the cart drift off the track.
preset: cartpole/dqn
total_steps: 300_000
vec:
  num_envs: 16
net:
  hidden: [64, 64]
agent:
  loss: mse
  replay_ratio: 0.0625
  learning_rate_schedule: linear
  rollout_steps: 16
  n_step: 16
  gamma: 0.995
  learning_rate: 2e-3
  target_period: 128
  final_epsilon: 0.1
  exploration_fraction: 0.1
eval:
  num_envs: 20
