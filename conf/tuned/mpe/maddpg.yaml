# @package _global_
preset: mpe/maddpg
total_steps: 300_000
net:
  hidden: [128, 128]
vec:
  num_envs: 16
agent:
  batch_size: 128
  gamma: 0.9
  rollout_steps: 8
  replay_ratio: 0.0625
  learning_starts: 5_000
  learning_rate: 2e-3
  learning_rate_schedule: linear
  tau: 0.02
log:
  every: 10_000
eval:
  every: 100_000
  episodes: 100
