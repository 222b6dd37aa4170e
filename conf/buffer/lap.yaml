# Loss-adjusted priorities, as TD7 has them. The agent sets their floor, and its loss needs no weights.
defaults:
  - per
  - _self_

alpha: 0.4
beta: 0.0
final_beta: 0.0
