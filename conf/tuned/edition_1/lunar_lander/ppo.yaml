# @package _global_
preset: lunar_lander/ppo
total_steps: 1_000_000
vec:
  num_envs: 16
agent:
  rollout_steps: 128
  minibatch_size: 256
  epochs: 4
  learning_rate: 1e-3
  learning_rate_schedule: linear
  gamma: 0.999
  gae_lambda: 0.98
  entropy_coef: 0.01
log:
  every: 20_000
eval:
  every: 200_000
  episodes: 50
checkpoint:
  every: 250_000
