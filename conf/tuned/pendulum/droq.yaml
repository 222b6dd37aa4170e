# @package _global_
preset: pendulum/droq
total_steps: 5_000
net:
  hidden: [64, 64]
agent:
  replay_ratio: 5.0
  policy_delay: 5
  learning_starts: 500
  batch_size: 128
  gamma: 0.98
  learning_rate: 2e-3
  learning_rate_schedule: linear
  temperature: 0.3
eval:
  episodes: 100
  num_envs: 100
  every: 5_000
