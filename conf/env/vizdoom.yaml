# @package _global_
# Needs the vizdoom extra.
defaults:
  - override /net@_global_.net: cnn

env:
  _target_: rl.envs.vizdoom.Doom
  id: VizdoomBasic-v1
  frame_skip: 4
  gray: true
  downscale: 2  # The game draws 160x120 pixels; this averages blocks of them.
  notifications: true  # Show the words of the game's messages, in scenarios that give them.
  kwargs: {}
