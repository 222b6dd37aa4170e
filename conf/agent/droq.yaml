# @package _global_
defaults:
  - sac
  - _self_

agent:
  _target_: rl.agents.droq.DroQ
  dropout: 0.01         # In the critics, as is the normalization: layer, batch or none.
  normalization: layer
  replay_ratio: 20.0
  policy_delay: 20      # Critic updates for each of the actor.
  learning_starts: 5000
