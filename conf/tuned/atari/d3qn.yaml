# @package _global_
defaults:
  - atari/dqn
  - _self_

preset: atari/d3qn
