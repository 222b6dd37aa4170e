# PPO for each agent of a team. ppo.yaml explains the other keys.
defaults:
  - ppo
  - _self_

share_parameters: true  # false: a learner for each agent, as opposing teams need.
agent_id: true          # With shared parameters: add each agent's number to its observation.
rollout_steps: 128
minibatch_size: 256
epochs: 5
entropy_coef: 0.01
