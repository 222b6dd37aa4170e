# @package _global_
defaults:
  - highway/ppo
  - _self_

preset: highway/mappo
