# @package _global_
# Reproduces a result in docs/scores.md: python train.py -m experiment=half_cheetah_td3_uniform seed=1
defaults:
  - override /env: half_cheetah
  - override /agent: td3
  - override /buffer: uniform

total_steps: 340_000
compile: true
