# @package _global_
defaults:
  - dqn
  - _self_

preset: gpu/cartpole/dueling_dqn
