# @package _global_
defaults:
  - cartpole/dqn
  - _self_

preset: cartpole/dueling_dqn
