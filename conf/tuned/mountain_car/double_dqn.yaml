# @package _global_
defaults:
  - mountain_car/dqn
  - _self_

preset: mountain_car/double_dqn
