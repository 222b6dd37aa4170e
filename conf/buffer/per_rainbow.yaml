defaults:
  - per
  - _self_

alpha: 0.5
