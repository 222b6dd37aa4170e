# @package _global_
defaults:
  - dqn
  - _self_

preset: acrobot/d3qn
