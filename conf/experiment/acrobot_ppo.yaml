# @package _global_
# Reproduces a result in docs/scores.md: python train.py -m experiment=acrobot_ppo 'seed=range(13,23)'
defaults:
  - override /env: acrobot
  - override /agent: ppo

total_steps: 1_000_000
compile: true
