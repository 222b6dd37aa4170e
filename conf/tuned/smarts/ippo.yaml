# @package _global_
preset: smarts/ippo
total_steps: 16_000
vec:
  num_envs: 2
agent:
  rollout_steps: 128
  minibatch_size: 192
  epochs: 8
  learning_rate: 2e-3
  learning_rate_schedule: linear
  gamma: 0.97
  gae_lambda: 0.9
eval:
  every: 0
  episodes: 16
log:
  every: 1_000
