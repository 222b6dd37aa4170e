# @package _global_
# Needs the vizdoom extra.
defaults:
  - override /net@_global_.net: cnn

env:
  _target_: rl.envs.vizdoom.Doom
  id: VizdoomBasic-v1
  frame_skip: 4
  gray: true
  downscale: 2  # Divide the height and width of the 160x120 screen by this, averaging the pixels.
  notifications: true  # Add the words of the game's messages to the observation, if the scenario has any.
  kwargs: {}
