# @package _global_
defaults:
  - legged/ppo
  - _self_

preset: isaaclab/ppo
vec:
  num_envs: 4096
eval:
  every: 5_000_000
