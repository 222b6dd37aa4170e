# @package _global_
defaults:
  - dqn
  - _self_

agent:
  dueling: true
