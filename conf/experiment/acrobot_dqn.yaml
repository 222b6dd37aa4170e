# @package _global_
# A result of docs/scores.md: python train.py -m experiment=acrobot_dqn seed=0,1,2
defaults:
  - override /env: acrobot
  - override /agent: dqn

total_steps: 99_000
compile: true
