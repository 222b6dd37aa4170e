# @package _global_
defaults:
  - override /suggested_net@_global_.suggested_net: mlp_wide

agent:
  _target_: rl.agents.dqn.DQN
  double: false
  dueling: false
  loss: huber                       # huber or mse
  target_period: 250                # Updates between moves of the target network,
  tau: 1.0                          # and the share of the way that it moves.
  final_epsilon: 0.05
  exploration_fraction: 0.1         # The share of total_steps over which epsilon falls from 1.
  rollout_steps: 4                  # Steps of each sub-env in a round.
  replay_ratio: 0.25                # Updates for each env step, however many envs there are.
  learning_starts: 1000             # Env steps of random actions before the first update.
  batch_size: 64
  n_step: 1
  gamma: 0.99
  learning_rate: 5e-4
  learning_rate_schedule: constant  # constant, or down to 0 at total_steps: linear or cosine.
  max_grad_norm: 10.0
  normalize_observations: false
  action_masks: true                # Obey observation["action_mask"], if the env has one.
  memory: 0                         # The size of a memory_net after the network. A batch is then of windows,
  sequence_length: 16               # each with this many steps to learn from,
  burn_in: 4                        # after these, which only bring the stored memory up to date.
  share_parameters: true            # For a team. false: a learner for each agent.
  agent_id: true                    # With shared parameters: add each agent's number to its observation.
