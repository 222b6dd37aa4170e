# @package _global_
# Uniform against prioritized replay: python train.py sweep=replay
hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/replay
  sweeper:
    params:
      env: pendulum
      agent: sac
      buffer: uniform,per
      seed: range(5)
      eval.every: 1000
