# @package _global_
defaults:
  - cleanup/ippo
  - _self_

preset: cleanup/mappo
