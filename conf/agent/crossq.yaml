# @package _global_
defaults:
  - override /suggested_net@_global_.suggested_net: mlp_wide

critic_net:
  hidden: [2048, 2048]              # Slow on a CPU. Left out if you choose another net or critic_net.
agent:
  _target_: rl.agents.crossq.CrossQ
  critics: 2
  temperature: 1.0                  # At the start.
  learn_temperature: true
  target_entropy: null              # null: minus the number of action parts.
  normalization: batch              # In the actor and the critics: batch (renormalisation), layer or none.
  policy_delay: 3                   # Critic updates for each of the actor.
  rollout_steps: 1                  # Steps of each sub-env in a round.
  replay_ratio: 1.0                 # Updates for each env step, however many envs there are.
  learning_starts: 5000             # Env steps of random actions before the first update.
  batch_size: 256
  n_step: 1
  gamma: 0.99
  learning_rate: 1e-3
  learning_rate_schedule: constant  # constant, or down to 0 at total_steps: linear or cosine.
  max_grad_norm: null
  normalize_observations: false
  actor_keys: null                  # The entries of a Dict observation that the actor sees, as in [a,b],
  critic_keys: null                 # and those that the critics see. null: the simulator's choice, or all.
