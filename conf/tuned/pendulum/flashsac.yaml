# @package _global_
preset: pendulum/flashsac
total_steps: 15_000
net:
  width: 16
  blocks: 1
critic_net:
  width: 32
agent:
  rollout_steps: 8
  replay_ratio: 0.25
  learning_starts: 500
  batch_size: 128
  gamma: 0.98
  tau: 0.05
  learning_rate: 5e-3
  learning_rate_schedule: linear
eval:
  episodes: 100
  num_envs: 100
  every: 5_000
