# @package _global_
preset: acrobot/rainbow
total_steps: 99_000
net:
  hidden: [128, 128]
agent:
  replay_ratio: 0.5
  batch_size: 64
  learning_starts: 1_000
  learning_rate: 1e-3
  learning_rate_schedule: linear
  rollout_steps: 32
  target_period: 100
  normalize_observations: true
  least_return: -100.0
  most_return: 0.0
buffer:
  capacity: 50_000
eval:
  episodes: 100
  num_envs: 20
