# @package _global_
defaults:
  - vdn
  - _self_

agent:
  _target_: rl.agents.qmix.QMIX
  mixer: 32         # The width of the mixing network,
  hypernetwork: 64  # and of those that make its weights from the global state.
