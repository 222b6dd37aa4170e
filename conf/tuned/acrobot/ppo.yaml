# @package _global_
preset: acrobot/ppo
total_steps: 1_000_000
net:
  activation: tanh  # With ReLU, some seeds never find the goal.
vec:
  num_envs: 64
agent:
  rollout_steps: 64
  minibatch_size: 1024
  epochs: 6
  learning_rate: 8e-3
  learning_rate_schedule: linear
  gae_lambda: 0.94
  entropy_coef: 0.02
log:
  every: 10_000
eval:
  every: 100_000
  episodes: 100
  num_envs: 20
