# @package _global_
defaults:
  - sac
  - _self_

agent:
  _target_: rl.agents.tqc.TQC
  quantiles: 25  # Of each critic.
  dropped: 2     # For each critic, from the top of their pooled quantiles.
