# @package _global_
preset: minatar/pqn
total_steps: 3_000_000
agent:
  learning_rate: 1e-3
log:
  every: 50_000
eval:
  every: 500_000
  episodes: 100
  num_envs: 50
