# @package _global_
defaults:
  - edition_1/harvest/ippo
  - _self_

preset: harvest/mappo
