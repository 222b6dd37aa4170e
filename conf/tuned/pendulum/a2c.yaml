# @package _global_
# The initial state decides most of a Pendulum episode's return, so evaluation takes 100 episodes.
preset: pendulum/a2c
total_steps: 1_200_000
vec:
  num_envs: 64
net:
  activation: relu
agent:
  rollout_steps: 8
  learning_rate: 1e-3  # At 2e-3, about one seed in ten gets stuck.
  learning_rate_schedule: linear
  gamma: 0.95
  gae_lambda: 0.9
eval:
  episodes: 100
  num_envs: 100
  every: 100_000
