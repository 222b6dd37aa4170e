# Loss-adjusted priorities: a floor of 1 under the TD errors, and a Huber loss in place of importance weights.
defaults:
  - per
  - _self_

_target_: rl.buffers.prioritized.LossAdjustedBuffer
alpha: 0.4
beta: 0.0
final_beta: 0.0
