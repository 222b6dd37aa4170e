# @package _global_
defaults:
  - legged/flashsac
  - _self_

preset: mjlab/flashsac
eval:
  every: 5_000_000
