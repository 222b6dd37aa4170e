# @package _global_
defaults:
  - atari/dqn
  - _self_

preset: atari/double_dqn
