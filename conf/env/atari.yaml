# @package _global_
# Needs the atari extra.
defaults:
  - override /net@_global_.net: cnn

env:
  _target_: rl.envs.atari.make_atari
  game: Pong
  sticky_actions: 0.25  # The chance that a frame repeats the last action. 0 gives the NoFrameskip-v4 games.
  noop_max: 30          # Each episode starts with a random number of no-ops, up to this many.
  frame_skip: 4         # Frames for each action. The observation is the pixel-wise maximum of the last two.
  screen_size: 84       # The side of the grayscale observation, in pixels.
  frame_stack: 4
  kwargs: {}
clip_rewards: true
eval:
  max_steps: 27_000     # The game's time limit of 30 minutes.
