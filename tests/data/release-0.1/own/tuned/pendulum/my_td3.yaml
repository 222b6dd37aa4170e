# @package _global_
defaults:
  - pendulum/td3
  - _self_
