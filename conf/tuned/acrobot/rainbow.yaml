# @package _global_
preset: acrobot/rainbow
total_steps: 300_000
net:
  hidden: [128, 128]
vec:
  num_envs: 16
agent:
  replay_ratio: 0.125
  batch_size: 128
  learning_starts: 1_000
  learning_rate: 2e-3
  learning_rate_schedule: linear
  rollout_steps: 32
  target_period: 25
  n_step: 1
  gamma: 0.98
  normalize_observations: true
  atoms: 31
  least_return: -60.0  # A little below -50, the discounted return of an endless episode.
  most_return: 0.0
  noise: 0.1
  final_epsilon: 0.2
  exploration_fraction: 0.1
buffer:
  capacity: 300_000
eval:
  episodes: 100
  num_envs: 20
