# @package _global_
preset: walker2d/ppo
total_steps: 1_000_000
vec:
  num_envs: 16
agent:
  rollout_steps: 128
  minibatch_size: 128
  learning_rate: 5e-4
  learning_rate_schedule: linear
  log_std_init: -0.7
log:
  every: 20_000
eval:
  every: 200_000
  episodes: 10
checkpoint:
  every: 250_000
