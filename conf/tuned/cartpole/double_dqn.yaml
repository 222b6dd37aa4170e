# @package _global_
defaults:
  - cartpole/dqn
  - _self_

preset: cartpole/double_dqn
