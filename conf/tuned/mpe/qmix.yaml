# @package _global_
# With VDN's short returns, QMIX overestimates values, and one seed in three diverges.
defaults:
  - mpe/vdn
  - _self_

preset: mpe/qmix
total_steps: 500_000
agent:
  sequence_length: 8
  batch_size: 16
  n_step: 8
  td_lambda: 1.0
  learning_rate: 1e-3
  target_period: 200
