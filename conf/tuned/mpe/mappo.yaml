# @package _global_
defaults:
  - mpe/ippo
  - _self_

preset: mpe/mappo
