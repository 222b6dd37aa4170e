# @package _global_
preset: lbf/vdn
total_steps: 1_500_000
net:
  hidden: [128, 128]
  activation: relu
vec:
  num_envs: 32
agent:
  memory: 0
  sequence_length: 4
  batch_size: 64
  n_step: 4
  td_lambda: 0.6
  gamma: 0.95
  replay_ratio: 0.02
  learning_starts: 100_000
  reward_scale: 40
  learning_rate: 1e-3
  learning_rate_schedule: linear
  target_period: 100
  exploration_fraction: 0.33
  normalize_observations: true
buffer:
  capacity: 1_000_000
log:
  every: 50_000
eval:
  every: 200_000
  episodes: 200
checkpoint:
  every: 500_000
