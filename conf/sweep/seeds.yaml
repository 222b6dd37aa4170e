# @package _global_
# One config on five seeds: python train.py sweep=seeds env=cartpole agent=a2c
hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/seeds
  sweeper:
    params:
      seed: range(5)
