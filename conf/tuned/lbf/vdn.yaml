# @package _global_
preset: lbf/vdn
total_steps: 2_000_000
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
  learning_starts: 20_000
  learning_rate: 1e-3
  learning_rate_schedule: linear
  target_period: 100
  exploration_fraction: 0.25
  normalize_observations: true
log:
  every: 50_000
eval:
  every: 200_000
  episodes: 200
checkpoint:
  every: 500_000
