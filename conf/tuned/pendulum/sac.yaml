# @package _global_
# The start decides most of a Pendulum episode's return, so evaluation takes 100 episodes.
preset: pendulum/sac
total_steps: 15_000
net:
  hidden: [64, 64]
agent:
  rollout_steps: 4
  replay_ratio: 0.5
  learning_starts: 500
  batch_size: 128
  gamma: 0.98
  tau: 0.02
  learning_rate: 2e-3
  learning_rate_schedule: linear
  temperature: 0.3
eval:
  episodes: 100
  num_envs: 100
  every: 5_000
