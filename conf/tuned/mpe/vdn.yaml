# @package _global_
preset: mpe/vdn
total_steps: 600_000
net:
  hidden: [128, 128]
  activation: relu
vec:
  num_envs: 16
agent:
  memory: 0
  sequence_length: 4
  batch_size: 32
  n_step: 4
  td_lambda: 0.6
  final_epsilon: 0.1
  gamma: 0.9
  replay_ratio: 0.0625
  learning_rate: 2e-3
  learning_rate_schedule: linear
  target_period: 100
  exploration_fraction: 0.2
buffer:
  capacity: 100_000
log:
  every: 10_000
eval:
  every: 100_000
  episodes: 100
