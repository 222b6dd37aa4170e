# @package _global_
defaults:
  - dqn
  - _self_

preset: mountain_car/dueling_dqn
