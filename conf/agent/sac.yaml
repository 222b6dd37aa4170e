# @package _global_
defaults:
  - override /suggested_net@_global_.suggested_net: mlp_wide

agent:
  _target_: rl.agents.sac.SAC
  critics: 2
  temperature: 1.0                  # At the start.
  learn_temperature: true
  target_entropy: null              # null: minus the number of action parts; if Discrete, 0.3 of the most.
  tau: 0.005
  rollout_steps: 1                  # Steps of each sub-env in a round.
  replay_ratio: 1.0                 # Updates for each env step, however many envs there are.
  learning_starts: 1000             # Env steps of random actions before the first update.
  batch_size: 256
  n_step: 1
  gamma: 0.99
  learning_rate: 3e-4
  learning_rate_schedule: constant  # constant, or down to 0 at total_steps: linear or cosine.
  max_grad_norm: null
  normalize_observations: false
  memory: 0                         # The size of the actor's and the critics' memory_net. A batch is then of windows,
  sequence_length: 16               # each with this many steps to learn from,
  burn_in: 4                        # after these, which only fill the memories. The critics' starts empty.
  actor_keys: null                  # The entries of a Dict observation that the actor sees, as in [a,b],
  critic_keys: null                 # and those that the critics see. null: the simulator's choice, or all.
