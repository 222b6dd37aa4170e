# @package _global_
# Reproduces a result in docs/scores.md: python train.py -m experiment=hopper_ppo seed=3,4,5
defaults:
  - override /env: hopper
  - override /agent: ppo

total_steps: 1_000_000
compile: true
