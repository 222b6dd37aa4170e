# @package _global_
defaults:
  - lbf/vdn
  - _self_

preset: lbf/qmix
