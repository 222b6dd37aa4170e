# @package _global_
defaults:
  - gpu/cleanup/ippo
  - _self_

preset: gpu/cleanup/mappo
