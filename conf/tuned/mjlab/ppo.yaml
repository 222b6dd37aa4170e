# @package _global_
defaults:
  - legged/ppo
  - _self_

preset: mjlab/ppo
eval:
  every: 5_000_000
