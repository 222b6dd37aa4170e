# @package _global_
preset: pendulum_parts/dagger
total_steps: 100_000
net:
  activation: relu
vec:
  num_envs: 16
eval:
  episodes: 100
  num_envs: 50
