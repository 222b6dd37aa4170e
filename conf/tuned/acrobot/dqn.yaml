# @package _global_
preset: acrobot/dqn
total_steps: 99_000
net:
  hidden: [128, 128]
agent:
  loss: mse
  replay_ratio: 0.5
  batch_size: 128
  learning_rate: 1e-3
  learning_rate_schedule: linear
  rollout_steps: 32
  n_step: 3
  gamma: 0.98
  target_period: 100
  final_epsilon: 0.1
buffer:
  capacity: 50_000
eval:
  episodes: 100
  num_envs: 20
