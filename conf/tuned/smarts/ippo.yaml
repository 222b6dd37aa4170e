# @package _global_
preset: smarts/ippo
total_steps: 8_000
vec:
  num_envs: 2
agent:
  minibatch_size: 128
  learning_rate: 1e-3
  learning_rate_schedule: linear
eval:
  every: 0
  episodes: 4
log:
  every: 1_000
