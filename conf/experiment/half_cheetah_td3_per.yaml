# @package _global_
# Reproduces a result in docs/scores.md: python train.py -m experiment=half_cheetah_td3_per seed=1
defaults:
  - override /env: half_cheetah
  - override /agent: td3
  - override /buffer: per

total_steps: 340_000
compile: true
