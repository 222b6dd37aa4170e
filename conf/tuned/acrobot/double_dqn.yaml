# @package _global_
defaults:
  - dqn
  - _self_

preset: acrobot/double_dqn
