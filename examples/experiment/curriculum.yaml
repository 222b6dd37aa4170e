# @package _global_
defaults:
  - override /env: corridor

env:
  env:
    _target_: curriculum.GrowingCorridor
    length: 20
callbacks:
  curriculum:
    _target_: curriculum.Curriculum
    every: 500
    target: -15
agent:
  rollout_steps: 64
eval:
  every: 2_000
