# @package _global_
preset: harvest/ippo
total_steps: 200_000
vec:
  num_envs: 8
agent:
  rollout_steps: 128
  minibatch_size: 512
  epochs: 2
  learning_rate: 2e-3
  learning_rate_schedule: linear
  gamma: 0.95
  gae_lambda: 0.9
log:
  every: 10_000
eval:
  every: 100_000
  episodes: 8
