# @package _global_
defaults:
  - dqn
  - _self_

preset: cartpole/dueling_dqn
