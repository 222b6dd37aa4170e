# @package _global_
preset: acrobot/qrdqn
total_steps: 300_000
net:
  hidden: [128, 128]
vec:
  num_envs: 16
agent:
  replay_ratio: 0.25
  batch_size: 128
  learning_starts: 1_000
  learning_rate: 2e-3
  learning_rate_schedule: linear
  rollout_steps: 32
  target_period: 50
  gamma: 0.98
  normalize_observations: true
  quantiles: 8
  final_epsilon: 0.2
  exploration_fraction: 0.3
buffer:
  capacity: 300_000
eval:
  episodes: 100
  num_envs: 20
