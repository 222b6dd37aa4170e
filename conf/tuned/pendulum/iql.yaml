# @package _global_
preset: pendulum/iql
total_steps: 10_000
net:
  hidden: [64, 64]
agent:
  batch_size: 128
  learning_rate: 2e-3
  learning_rate_schedule: linear
  gamma: 0.98
  tau: 0.02
eval:
  episodes: 100
  num_envs: 50
  every: 5_000
