# @package _global_
preset: cartpole_no_velocity/dqn
total_steps: 200_000
net:
  hidden: []
vec:
  num_envs: 8
agent:
  memory: 32
  sequence_length: 8
  double: true
  loss: mse
  n_step: 5
  batch_size: 32
  replay_ratio: 0.125
  rollout_steps: 16
  learning_rate: 3e-3
  learning_rate_schedule: linear
  target_period: 64
  normalize_observations: true
buffer:
  capacity: 50_000
eval:
  num_envs: 20
