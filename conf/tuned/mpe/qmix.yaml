# @package _global_
defaults:
  - mpe/vdn
  - _self_

preset: mpe/qmix
