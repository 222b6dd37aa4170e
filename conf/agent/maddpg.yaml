# @package _global_
defaults:
  - override /suggested_net@_global_.suggested_net: mlp_wide

agent:
  _target_: rl.agents.maddpg.MADDPG
  share_parameters: true            # false: an actor and a critic for each agent, as opposing teams need.
  agent_id: true                    # With shared parameters: add each agent's number to its observation.
  critics: 1                        # Targets use the lowest of them.
  policy_delay: 1                   # Critic updates for each of the actors and the targets.
  exploration_noise: 0.1            # For a Box, where the bounds are -1 and 1. Choices are sampled.
  output_penalty: 1e-3              # On the square of the actors' outputs, which keeps them from saturating.
  tau: 0.01
  rollout_steps: 25                 # Steps of each sub-env in a round.
  replay_ratio: 0.01                # Updates for each env step, however many envs there are.
  learning_starts: 25_000           # Env steps of random actions before the first update.
  batch_size: 1024
  n_step: 1
  gamma: 0.95
  learning_rate: 0.01
  learning_rate_schedule: constant  # constant, or down to 0 at total_steps: linear or cosine.
  max_grad_norm: 0.5
  normalize_observations: false
  actor_keys: null                  # The entries of a Dict observation that the actor sees, as in [a,b],
  critic_keys: null                 # and those that the critics see. null: the simulator's choice, or all.
