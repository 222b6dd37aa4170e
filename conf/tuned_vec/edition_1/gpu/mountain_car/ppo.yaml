# @package _global_
preset: gpu/mountain_car/ppo
total_steps: 2_000_000
vec:
  num_envs: 1024
net:
  activation: relu
agent:
  minibatch_size: 2048
  epochs: 4
  learning_rate: 3e-3
  learning_rate_schedule: linear
  rollout_steps: 32
  gae_lambda: 0.98
  entropy_coef: 0.01
eval:
  num_envs: 20
