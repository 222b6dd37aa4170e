# @package _global_
preset: pendulum/tqc
total_steps: 12_000
net:
  hidden: [64, 64]
agent:
  rollout_steps: 4
  replay_ratio: 0.5
  learning_starts: 500
  batch_size: 128
  gamma: 0.98
  tau: 0.02
  learning_rate: 3e-3
  learning_rate_schedule: linear
  temperature: 0.3
eval:
  episodes: 100
  num_envs: 100
  every: 5_000
