# @package _global_
preset: cartpole/a2c
total_steps: 200_000
vec:
  num_envs: 16
agent:
  learning_rate: 1e-3
  learning_rate_schedule: linear
  gae_lambda: 0.95
eval:
  num_envs: 20
