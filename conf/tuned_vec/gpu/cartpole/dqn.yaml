# @package _global_
preset: gpu/cartpole/dqn
total_steps: 2_000_000
agent:
  rollout_steps: 1
  replay_ratio: 0.008
  learning_starts: 10_000
eval:
  every: 500_000
