# @package _global_
defaults:
  - override /suggested_net@_global_.suggested_net: mlp_wide

vec:
  num_envs: 128
agent:
  _target_: rl.agents.pqn.PQN
  normalization: layer              # layer, batch or none. It stands in for the target network.
  rollout_steps: 32                 # Steps of each sub-env in a round.
  epochs: 2
  minibatch_size: 128
  learning_rate: 5e-4               # Of RAdam.
  learning_rate_schedule: linear    # constant, or down to 0 at total_steps: linear or cosine.
  gamma: 0.99
  q_lambda: 0.65
  max_grad_norm: 10.0
  final_epsilon: 0.05
  exploration_fraction: 0.1         # The share of total_steps over which epsilon falls from 1.
  normalize_observations: false
  action_masks: true                # Obey observation["action_mask"], if the env has one.
