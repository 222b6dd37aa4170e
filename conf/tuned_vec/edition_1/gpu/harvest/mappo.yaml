# @package _global_
defaults:
  - edition_1/gpu/harvest/ippo
  - _self_

preset: gpu/harvest/mappo
