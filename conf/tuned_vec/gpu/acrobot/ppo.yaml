# @package _global_
preset: gpu/acrobot/ppo
total_steps: 1_500_000
vec:
  num_envs: 1024
net:
  activation: relu
agent:
  minibatch_size: 2048
  epochs: 4
  learning_rate: 3e-3
  learning_rate_schedule: linear
  rollout_steps: 16
  gae_lambda: 0.95
  entropy_coef: 0.0
log:
  every: 20_000
eval:
  every: 500_000
  episodes: 20
  num_envs: 20
