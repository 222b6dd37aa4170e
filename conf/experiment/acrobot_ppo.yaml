# @package _global_
# A result of docs/scores.md: python train.py -m experiment=acrobot_ppo seed=0,1,2
defaults:
  - override /env: acrobot
  - override /agent: ppo

total_steps: 400_000
compile: true
