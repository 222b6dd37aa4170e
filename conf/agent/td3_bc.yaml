# @package _global_
defaults:
  - td3
  - _self_

# The other keys are TD3's. replay_ratio, learning_starts and exploration_noise apply only online.
agent:
  _target_: rl.agents.td3_bc.TD3BC
  alpha: 2.5                    # The weight of Q against cloning. 0 only clones; poor data needs more.
  rollout_steps: 20             # Updates in a round. Online: steps of each sub-env.
  learning_rate: 3e-4
  normalize_observations: true  # By the dataset's mean and deviation.
