# @package _global_
defaults:
  - pendulum/ppo
  - _self_

preset: pendulum_parts/ppo
