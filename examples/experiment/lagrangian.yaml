# @package _global_
defaults:
  - override /env: pendulum

label: PPO-Lagrangian
wrappers:
  effort: {_target_: effort.Effort}
agent:
  _target_: lagrangian_ppo.LagrangianPPO
  cost_limit: 0.75  # For a step, and so 150 for an episode.
  multiplier_rate: 0.001
log:
  info_sum: [cost]
eval:
  stochastic: true  # The limit is on the policy that explores.
