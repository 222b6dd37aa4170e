# @package _global_
defaults:
  - mpe/vdn
  - _self_

preset: mpe/qmix
total_steps: 500_000
# With shorter returns, the mixer's overestimates can feed on themselves and grow without bound.
agent:
  learning_rate: 1e-3
  n_step: 8
  td_lambda: 1.0
  target_period: 200
