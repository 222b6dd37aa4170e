# @package _global_
defaults:
  - override /suggested_net@_global_.suggested_net: mlp_wide

agent:
  _target_: rl.agents.bc.BC
  rollout_steps: 50                 # Updates in a round.
  batch_size: 256
  learning_rate: 1e-3
  learning_rate_schedule: cosine    # constant, or down to 0 at total_steps: linear or cosine.
  max_grad_norm: null
  normalize_observations: true      # By the dataset's mean and deviation.
  action_masks: true                # Obey observation["action_mask"], if the env has one.
  actor_keys: null                  # The entries of a Dict observation that the actor sees. null: all.
