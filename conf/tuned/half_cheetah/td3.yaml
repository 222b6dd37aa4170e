# @package _global_
# With 5,000 random steps and a learning rate of 1e-3, the cheetah can learn to run on its back.
preset: half_cheetah/td3
total_steps: 1_000_000
agent:
  rollout_steps: 4
  learning_starts: 25_000
  learning_rate: 3e-4
log:
  every: 5_000
eval:
  every: 20_000
  episodes: 10
