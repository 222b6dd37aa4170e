# @package _global_
# At gamma 0.99, hovering for ever costs far less than a crash, so the lander never risks a landing.
preset: lunar_lander/sac
total_steps: 200_000
net:
  hidden: [128, 128]
agent:
  batch_size: 128
  rollout_steps: 16
  replay_ratio: 0.25
  n_step: 5
  gamma: 0.998
  tau: 0.02
  temperature: 0.2
  learning_rate: 1e-3
  learning_rate_schedule: linear
