# @package _global_
preset: half_cheetah/sac
total_steps: 1_000_000
agent:
  rollout_steps: 4
  learning_starts: 5_000
log:
  every: 5_000
eval:
  every: 20_000
  episodes: 10
