# @package _global_
defaults:
  - override /suggested_net@_global_.suggested_net: mlp_wide
  - override /buffer@_global_.buffer: per_rainbow

agent:
  _target_: rl.agents.rainbow.Rainbow
  atoms: 51
  least_return: -10.0               # The atoms span the discounted returns that it can tell apart. These suit
  most_return: 10.0                 # clip_rewards=true. They are widened when a return does not fit.
  noise: 0.5                        # Where the noisy layers' scale starts.
  double: true
  dueling: true
  target_period: 2000               # Updates between moves of the target network,
  tau: 1.0                          # and the share of the way that it moves.
  final_epsilon: 0.0
  exploration_fraction: 0.0         # The share of total_steps over which epsilon falls from 1.
  rollout_steps: 4                  # Steps of each sub-env in a round.
  replay_ratio: 0.25                # Updates for each env step, however many envs there are.
  learning_starts: 20_000           # Env steps of random actions before the first update.
  batch_size: 32
  n_step: 3
  gamma: 0.99
  learning_rate: 6.25e-5
  learning_rate_schedule: constant  # constant, or down to 0 at total_steps: linear or cosine.
  max_grad_norm: 10.0
  normalize_observations: false
  action_masks: true                # Obey observation["action_mask"], if the env has one.
  memory: 0                         # dqn.yaml explains these five.
  sequence_length: 16
  burn_in: 4
  share_parameters: true
  agent_id: true
