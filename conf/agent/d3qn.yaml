# @package _global_
defaults:
  - dqn
  - _self_

agent:
  double: true
  dueling: true
