# @package _global_
# The initial state decides most of a return, so evaluation takes 100 episodes.
preset: pendulum_no_velocity/sac
total_steps: 99_000
net:
  hidden: [64, 64]
vec:
  num_envs: 8
agent:
  memory: 32
  # With short windows and old carries in the buffer, some seeds learn and then get worse again.
  sequence_length: 20
  burn_in: 8
  batch_size: 20
  rollout_steps: 8
  replay_ratio: 0.125
  gamma: 0.97
  tau: 0.02
  learning_rate: 1e-3
  max_grad_norm: 10
  learning_rate_schedule: linear
  temperature: 0.3
buffer:
  capacity: 25_000
eval:
  episodes: 100
  num_envs: 50
