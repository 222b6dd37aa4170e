# @package _global_
defaults:
  - legged/ppo
  - _self_

preset: isaaclab/ppo
eval:
  every: 5_000_000
