# @package _global_
preset: gpu/mountain_car_continuous/ppo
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
  gamma: 0.999
  gae_lambda: 0.98
  log_std_init: 1.0
eval:
  num_envs: 20
