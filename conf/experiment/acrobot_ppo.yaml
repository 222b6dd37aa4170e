# @package _global_
# A result of docs/scores.md: python train.py -m experiment=acrobot_ppo seed=3,4,5,6,7,8,9,10,11,12
defaults:
  - override /env: acrobot
  - override /agent: ppo

total_steps: 1_000_000
compile: true
