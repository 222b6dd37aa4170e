# @package _global_
preset: cartpole/pqn
total_steps: 500_000
net:
  hidden: [64, 64]
vec:
  num_envs: 32
agent:
  rollout_steps: 64
  epochs: 4
  learning_rate: 1e-3
  q_lambda: 0.95
  final_epsilon: 0.2
  exploration_fraction: 0.2
  normalize_observations: true
log:
  every: 10_000
eval:
  every: 100_000
  num_envs: 20
