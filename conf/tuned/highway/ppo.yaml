# @package _global_
preset: highway/ppo
total_steps: 4_000
agent:
  rollout_steps: 64
  minibatch_size: 64
  learning_rate: 1e-3
  learning_rate_schedule: linear
  gamma: 0.9
  gae_lambda: 0.9
log:
  every: 500
eval:
  every: 0
