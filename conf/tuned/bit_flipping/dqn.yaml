# @package _global_
preset: bit_flipping/dqn
total_steps: 30_000
net:
  hidden: [256]
vec:
  num_envs: 16
agent:
  double: true
  loss: mse
  gamma: 0.9
  batch_size: 128
  replay_ratio: 0.125
  learning_rate: 2e-3
  learning_rate_schedule: linear
  target_period: 50
  final_epsilon: 0.1
eval:
  episodes: 200
  num_envs: 20
