# @package _global_
# With less exploration, some seeds learn only to stand still or to hop once.
preset: hopper/ppo
total_steps: 1_000_000
vec:
  num_envs: 16
agent:
  rollout_steps: 128
  minibatch_size: 128
  learning_rate: 5e-4
  learning_rate_schedule: linear
  gae_lambda: 0.97
  entropy_coef: 0.005
log:
  every: 20_000
eval:
  every: 200_000
  episodes: 10
checkpoint:
  every: 250_000
