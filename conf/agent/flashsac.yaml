# @package _global_
defaults:
  - override /suggested_net@_global_.suggested_net: unit_residual

critic_net:
  width: 256                        # Slow on a CPU. Left out if you choose another net or critic_net.
agent:
  _target_: rl.agents.flashsac.FlashSAC
  critics: 2
  atoms: 101                        # Of each critic, from -5 to 5. Rewards are scaled to fit.
  temperature: 0.01                 # At the start.
  learn_temperature: true
  target_entropy: null              # null: that of a Gaussian with a deviation of 0.15.
  noise_repeat: 16                  # The most steps that keep one exploration noise. A round's end also ends it.
  tau: 0.01
  policy_delay: 2                   # Critic updates for each of the actor.
  rollout_steps: 16                 # Steps of each sub-env in a round.
  replay_ratio: null                # Updates for each env step. null: two for a step of all envs, and at most 1.
  learning_starts: 10_000           # Env steps of random actions before the first update.
  batch_size: 2048
  n_step: 3
  gamma: 0.99
  learning_rate: 3e-4
  learning_rate_schedule: constant  # constant, or down to 0 at total_steps: linear or cosine.
  max_grad_norm: null
  normalize_observations: false     # unit_residual's first layer does so. With another net, set it to true.
  actor_keys: null                  # The entries of a Dict observation that the actor sees, as in [a,b],
  critic_keys: null                 # and those that the critics see. null: the simulator's choice, or all.
