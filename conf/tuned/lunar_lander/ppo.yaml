# @package _global_
preset: lunar_lander/ppo
total_steps: 1_000_000
net:
  activation: relu
vec:
  num_envs: 32
agent:
  rollout_steps: 128
  minibatch_size: 512
  epochs: 8
  learning_rate: 1.5e-3
  learning_rate_schedule: linear
  gamma: 0.997
  gae_lambda: 0.97
  entropy_coef: 0.01
log:
  every: 20_000
eval:
  every: 200_000
  episodes: 50
checkpoint:
  every: 250_000
