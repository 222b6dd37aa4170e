# @package _global_
defaults:
  - two_step/vdn
  - _self_

preset: two_step/qmix
agent:
  mixer: 8
