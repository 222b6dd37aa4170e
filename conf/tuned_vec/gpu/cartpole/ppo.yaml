# @package _global_
preset: gpu/cartpole/ppo
total_steps: 1_200_000
vec:
  num_envs: 1024
agent:
  minibatch_size: 2048
  epochs: 4
  learning_rate: 3e-3
  learning_rate_schedule: linear
  rollout_steps: 32
eval:
  num_envs: 20
