# @package _global_
# dqn.yaml explains the other keys.
defaults:
  - dqn
  - _self_
  - override /suggested_net@_global_.suggested_net: mlp

agent:
  _target_: rl.agents.vdn.VDN
  share_parameters: true  # false: a Q-network for each agent, under one loss.
  td_lambda: 1.0          # With n_step over 1: the weight of the further steps. 1 is the plain n-step return.
  reward_scale: 1.0       # Multiplies the team's reward. A small, sparse one drowns in the networks' own noise.
  memory: 64
  sequence_length: 16     # The steps of a window, also without memory.
  batch_size: 32          # Windows.
  double: true
  loss: mse
  target_period: 200
  replay_ratio: 0.03125
  rollout_steps: 8
buffer:
  capacity: 250_000
