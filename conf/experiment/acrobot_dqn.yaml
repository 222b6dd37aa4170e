# @package _global_
# Reproduces a result in docs/scores.md: python train.py -m experiment=acrobot_dqn seed=3,4,5
defaults:
  - override /env: acrobot
  - override /agent: dqn

total_steps: 99_000
compile: true
