# @package _global_
preset: acrobot/ppo
total_steps: 1_000_000
net:
  activation: relu
vec:
  num_envs: 64
agent:
  rollout_steps: 64
  minibatch_size: 1024
  epochs: 4
  learning_rate: 3e-3
  learning_rate_schedule: linear
  gae_lambda: 0.94
log:
  every: 10_000
eval:
  every: 100_000
  episodes: 100
  num_envs: 20
