# @package _global_
defaults:
  - mpe/vdn
  - _self_

preset: mpe/qmix
total_steps: 500_000
# With VDN's values, the mixer's overestimates can grow without bound.
agent:
  learning_rate: 1e-3
  td_lambda: 0.8
  target_period: 200
