# @package _global_
defaults:
  - gpu/pendulum/sac
  - _self_

preset: gpu/pendulum/td3
