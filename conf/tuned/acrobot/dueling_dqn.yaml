# @package _global_
defaults:
  - acrobot/dqn
  - _self_

preset: acrobot/dueling_dqn
