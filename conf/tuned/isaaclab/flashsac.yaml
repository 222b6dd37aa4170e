# @package _global_
defaults:
  - legged/flashsac
  - _self_

preset: isaaclab/flashsac
eval:
  every: 5_000_000
