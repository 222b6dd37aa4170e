# @package _global_
defaults:
  - gpu/mpe/ippo
  - _self_

preset: gpu/mpe/mappo
