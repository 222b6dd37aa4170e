# @package _global_
preset: acrobot/qrdqn
total_steps: 99_000
net:
  hidden: [128, 128]
agent:
  replay_ratio: 0.5
  batch_size: 128
  learning_starts: 1_000
  learning_rate: 1e-3
  learning_rate_schedule: linear
  rollout_steps: 32
  target_period: 100
  normalize_observations: true
  quantiles: 16
  final_epsilon: 0.1
  exploration_fraction: 0.3
buffer:
  capacity: 50_000
eval:
  episodes: 100
  num_envs: 20
