# @package _global_
preset: acrobot/dqn
total_steps: 99_000
net:
  hidden: [128, 128]
agent:
  loss: mse
  replay_ratio: 0.25
  learning_rate_schedule: linear
  rollout_steps: 32
  n_step: 3
  learning_rate: 1e-3
  target_period: 200
eval:
  num_envs: 20
