# @package _global_
defaults:
  - sac
  - _self_

preset: gpu/pendulum/td3
