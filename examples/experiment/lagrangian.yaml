# @package _global_
defaults:
  - override /env: cart
  - override /vec: gpu

label: PPO-Lagrangian
total_steps: 120_000
vec:
  num_envs: 64
net:
  hidden: [32, 32]
agent:
  _target_: lagrangian_ppo.LagrangianPPO
  cost_limit: 0.25  # For a step, and so 25 for an episode.
  multiplier_rate: 0.05  # If it lags, the throttle can stick beyond its bound while the multiplier winds up.
  rollout_steps: 16
  minibatch_size: 512
  epochs: 2
  learning_rate: 3e-3
  gamma: 0.9
log:
  info_sum: [cost]
eval:
  stochastic: true  # The limit is on the policy that explores.
