# Loss-adjusted prioritized replay (LAP): priority = max(|TD error|, 1)^alpha.
# A Huber loss takes the place of importance weights.
defaults:
  - per
  - _self_

_target_: rl.buffers.prioritized.LossAdjustedBuffer
alpha: 0.4
beta: 0.0
final_beta: 0.0
