# @package _global_
preset: pendulum/td7
total_steps: 15_000
net:
  hidden: [64, 64]
agent:
  embedding: 64
  assessed_episodes: 0  # The initial state decides most of a return, so one episode says little about a policy.
  target_period: 50
  rollout_steps: 4
  learning_starts: 1_000
  batch_size: 128
  gamma: 0.98
  learning_rate: 2e-3
  learning_rate_schedule: linear
eval:
  episodes: 100
  num_envs: 100
  every: 5_000
