# @package _global_
preset: cartpole/sac
total_steps: 60_000
net:
  hidden: [64, 64]
agent:
  rollout_steps: 16
  replay_ratio: 0.25
  batch_size: 128
  n_step: 3
  tau: 0.02
  target_entropy: 0.45
  temperature: 0.2
  learning_rate: 2e-3
  learning_rate_schedule: linear
eval:
  num_envs: 20
