# @package _global_
defaults:
  - override /suggested_net@_global_.suggested_net: mlp_wide
  - override /buffer@_global_.buffer: lap

critic_net:
  activation: elu                   # Of the embeddings too. Left out if you choose another net or critic_net.
agent:
  _target_: rl.agents.td7.TD7
  embedding: 256                    # Of the state, and of the state with an action.
  policy_delay: 2                   # Critic updates for each of the actor.
  target_period: 250                # Updates between copies to the target networks.
  target_noise: 0.2                 # All noise is in units where the action bounds are -1 and 1.
  target_noise_clip: 0.5
  exploration_noise: 0.1
  assessed_episodes: 20             # For a policy checkpoint. 0: none, and learning never waits.
  assess_from: 750_000              # Before this env step, a checkpoint rests on one episode.
  rollout_steps: 1                  # Steps of each sub-env in a round.
  replay_ratio: 1.0                 # Updates for each env step, however many envs there are.
  learning_starts: 25_000           # Env steps of random actions before the first update.
  batch_size: 256
  n_step: 1
  gamma: 0.99
  learning_rate: 3e-4
  learning_rate_schedule: constant  # constant, or down to 0 at total_steps: linear or cosine.
  max_grad_norm: null
  normalize_observations: false
  actor_keys: null                  # The entries of a Dict observation that the actor sees, as in [a,b],
  critic_keys: null                 # and those that the critics see. null: the simulator's choice, or all.
