# @package _global_
# Reproduces a result in docs/scores.md: python train.py -m experiment=lunar_lander_ppo seed=3,4,5,6,7
defaults:
  - override /env: lunar_lander
  - override /agent: ppo

total_steps: 1_000_000
compile: true
