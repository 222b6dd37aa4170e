# @package _global_
defaults:
  - td3
  - _self_

preset: pendulum/ddpg
