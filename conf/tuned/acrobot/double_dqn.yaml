# @package _global_
defaults:
  - acrobot/dqn
  - _self_

preset: acrobot/double_dqn
