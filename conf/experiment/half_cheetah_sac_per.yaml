# @package _global_
# Reproduces a result in docs/scores.md: python train.py -m experiment=half_cheetah_sac_per seed=0
defaults:
  - override /env: half_cheetah
  - override /agent: sac
  - override /buffer: per

total_steps: 200_000
compile: true
vec:
  num_envs: 4
agent:
  learning_rate: 3e-4
