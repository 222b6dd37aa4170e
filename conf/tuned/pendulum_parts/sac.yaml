# @package _global_
defaults:
  - pendulum/sac
  - _self_

preset: pendulum_parts/sac
