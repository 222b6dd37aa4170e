# @package _global_
defaults:
  - gpu/cartpole/dqn
  - _self_

preset: gpu/cartpole/d3qn
