# @package _global_
preset: mountain_car/dqn
total_steps: 119_000
net:
  hidden: [128, 128]
agent:
  loss: mse
  replay_ratio: 0.25
  learning_rate_schedule: linear
  rollout_steps: 32
  n_step: 3
  learning_rate: 3e-3
  target_period: 150
  gamma: 0.98
  normalize_observations: true
eval:
  num_envs: 20
