# @package _global_
preset: gpu/acrobot/ppo
total_steps: 1_500_000
vec:
  num_envs: 1024
agent:
  minibatch_size: 2048
  epochs: 4
  learning_rate: 6e-3
  learning_rate_schedule: linear
  rollout_steps: 16
  gae_lambda: 0.95
  entropy_coef: 0.01  # Without it, and with ReLU, about one seed in twenty never finds the goal.
log:
  every: 20_000
eval:
  every: 500_000
  episodes: 20
  num_envs: 20
