# @package _global_
# Reproduces a result in docs/scores.md: python train.py -m experiment=atari_ppo_breakout seed=1
# Breakout for one CPU core: frames of half the usual side, and a network to match.
defaults:
  - override /env: atari
  - override /agent: ppo
  - override /vec: envpool

total_steps: 1_600_000
env:
  game: Breakout
  screen_size: 42
net:
  convolutions: [[16, 6, 3], [32, 3, 2]]
  hidden: [128]
vec:
  num_envs: 16
  num_threads: 1
agent:
  rollout_steps: 64
  epochs: 3
  learning_rate: 1e-3
  clip_range: 0.2
  gamma: 0.98
  gae_lambda: 0.9
  center_images: true  # The ball covers less than a pixel.
eval:
  every: 0
  episodes: 32
  stochastic: true  # A greedy policy may never serve the ball.
