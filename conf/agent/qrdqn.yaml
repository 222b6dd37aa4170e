# @package _global_
defaults:
  - override /suggested_net@_global_.suggested_net: mlp_wide

agent:
  _target_: rl.agents.qrdqn.QRDQN
  quantiles: 200
  double: false
  dueling: false
  target_period: 2500               # Updates between moves of the target network,
  tau: 1.0                          # and the share of the way that it moves.
  final_epsilon: 0.01
  exploration_fraction: 0.1         # The share of total_steps over which epsilon falls from 1.
  rollout_steps: 4                  # Steps of each sub-env in a round.
  replay_ratio: 0.25                # Updates for each env step, however many envs there are.
  learning_starts: 50_000           # Env steps of random actions before the first update.
  batch_size: 32
  n_step: 1
  gamma: 0.99
  learning_rate: 5e-5
  learning_rate_schedule: constant  # constant, or down to 0 at total_steps: linear or cosine.
  max_grad_norm: null
  normalize_observations: false
  action_masks: true                # Obey observation["action_mask"], if the env has one.
  memory: 0                         # dqn.yaml explains these five.
  sequence_length: 16
  burn_in: 4
  share_parameters: true
  agent_id: true
