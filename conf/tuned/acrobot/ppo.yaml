# @package _global_
preset: acrobot/ppo
total_steps: 150_000
vec:
  num_envs: 8
agent:
  rollout_steps: 256
  minibatch_size: 256
  epochs: 6
  learning_rate: 1e-3
  learning_rate_schedule: linear
eval:
  num_envs: 20
