# @package _global_
# Reproduces a result in docs/scores.md: python train.py -m experiment=acrobot_dqn 'seed=range(20,40)'
defaults:
  - override /env: acrobot
  - override /agent: dqn

total_steps: 99_000
compile: true
