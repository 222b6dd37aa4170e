# @package _global_
preset: lunar_lander_continuous/sac
total_steps: 80_000
net:
  hidden: [128, 128]
agent:
  rollout_steps: 8
  replay_ratio: 0.4
  learning_starts: 5_000
  batch_size: 128
  n_step: 3
  learning_rate: 1e-3
  learning_rate_schedule: linear
  tau: 0.01
  temperature: 0.3
  target_entropy: -6
eval:
  every: 20_000
  episodes: 20
  num_envs: 20
