# IPPO whose critic also reads the global state.
defaults:
  - ippo
  - _self_

central_critic: true
normalize_values: true
normalize_rewards: false
