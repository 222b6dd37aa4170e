# @package _global_
# Reproduces a result in docs/scores.md: python train.py -m experiment=walker2d_ppo seed=0,1,2
defaults:
  - override /env: walker2d
  - override /agent: ppo

total_steps: 1_000_000
compile: true
