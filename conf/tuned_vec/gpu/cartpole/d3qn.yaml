# @package _global_
defaults:
  - dqn
  - _self_

preset: gpu/cartpole/d3qn
