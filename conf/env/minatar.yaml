# @package _global_
# Needs the minatar extra.
defaults:
  - override /net@_global_.net: cnn_minatar

env:
  _target_: rl.envs.minatar.MinAtar
  game: breakout  # asterix, breakout, freeway, seaquest or space_invaders
  kwargs: {}      # May set sticky_action_prob (default 0.1) and difficulty_ramping (default true).
