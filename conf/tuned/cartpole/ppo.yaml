# @package _global_
preset: cartpole/ppo
total_steps: 60_000
agent:
  rollout_steps: 128
  minibatch_size: 128
  epochs: 6
  learning_rate: 1e-3
  learning_rate_schedule: linear
eval:
  num_envs: 20
