# @package _global_
preset: acrobot/ppo
total_steps: 400_000
vec:
  num_envs: 16
agent:
  rollout_steps: 128
  minibatch_size: 256
  epochs: 6
  learning_rate: 1e-3
  learning_rate_schedule: linear
  gae_lambda: 0.94
log:
  every: 10_000
eval:
  every: 100_000
  episodes: 100
  num_envs: 20
