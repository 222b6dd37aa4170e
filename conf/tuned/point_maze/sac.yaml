# @package _global_
preset: point_maze/sac
total_steps: 80_000
net:
  hidden: [128, 128]
vec:
  num_envs: 8
agent:
  gamma: 0.98
  n_step: 3
  temperature: 0.1
  learning_rate: 1e-3
  learning_rate_schedule: linear
  replay_ratio: 0.25
  rollout_steps: 4
  learning_starts: 5_000
  tau: 0.02
log:
  every: 10_000
eval:
  every: 20_000
  episodes: 100
  num_envs: 20
