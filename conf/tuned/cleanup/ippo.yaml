# @package _global_
defaults:
  - harvest/ippo
  - _self_

preset: cleanup/ippo
