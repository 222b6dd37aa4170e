# @package _global_
# Reproduces a result in docs/scores.md: python train.py -m experiment=mountain_car_dqn 'seed=range(20,40)'
defaults:
  - override /env: mountain_car
  - override /agent: dqn

total_steps: 119_000
compile: true
eval:
  episodes: 100
  num_envs: 50
