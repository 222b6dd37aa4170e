# @package _global_
preset: mpe/ippo
total_steps: 300_000
net:
  activation: relu
vec:
  num_envs: 16
agent:
  rollout_steps: 104
  minibatch_size: 512
  epochs: 8
  learning_rate: 2e-3
  learning_rate_schedule: linear
  gamma: 0.9
  gae_lambda: 0.8
log:
  every: 10_000
eval:
  every: 100_000
  episodes: 100
checkpoint:
  every: 200_000
