# @package _global_
# Needs a multi-agent algorithm, such as mappo.
defaults:
  - override /net@_global_.net: cnn_small

env:
  _target_: rl.envs.dilemmas.cleanup
  num_agents: 5
  max_episode_steps: 1000
  batched:
    _target_: rl.envs.dilemmas.Cleanup
    num_agents: ${..num_agents}
    max_episode_steps: ${..max_episode_steps}
