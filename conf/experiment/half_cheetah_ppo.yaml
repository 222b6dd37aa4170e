# @package _global_
# Reproduces a result in docs/scores.md: python train.py -m experiment=half_cheetah_ppo seed=0,1,2
defaults:
  - override /env: half_cheetah
  - override /agent: ppo

total_steps: 1_000_000
compile: true
