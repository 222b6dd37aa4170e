# @package _global_
# Reproduces a result in docs/scores.md: python train.py -m experiment=lunar_lander_continuous_sac seed=3,4,5
defaults:
  - override /env: lunar_lander_continuous
  - override /agent: sac

total_steps: 250_000
compile: true
