# @package _global_
defaults:
  - override /suggested_net@_global_.suggested_net: mlp_wide

agent:
  _target_: rl.agents.iql.IQL
  critics: 2
  expectile: 0.7                    # V is the data's mean Q at 0.5, and nears its best Q towards 1.
  beta: 3.0                         # Per unit of return: an action weighs exp(beta advantage). 0 only clones.
  max_weight: 100.0
  tau: 0.005
  rollout_steps: 20                 # Updates in a round. Online: steps of each sub-env.
  replay_ratio: 1.0                 # Only online: updates for each env step,
  learning_starts: 1000             # and env steps before the first update.
  batch_size: 256
  n_step: 1
  gamma: 0.99
  learning_rate: 3e-4
  learning_rate_schedule: constant  # constant, or down to 0 at total_steps: linear or cosine.
  max_grad_norm: null
  normalize_observations: true      # By the dataset's mean and deviation.
  action_masks: true                # Obey observation["action_mask"], if the env has one.
  actor_keys: null                  # The entries of a Dict observation that the actor sees, as in [a,b],
  critic_keys: null                 # and those that the critics see. null: the simulator's choice, or all.
