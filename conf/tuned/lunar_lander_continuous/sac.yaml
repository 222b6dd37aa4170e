# @package _global_
# At gamma 0.99, hovering for ever costs far less than a crash, and many seeds never risk a landing.
preset: lunar_lander_continuous/sac
total_steps: 250_000
vec:
  num_envs: 16
net:
  hidden: [128, 128]
agent:
  replay_ratio: 0.1
  rollout_steps: 5
  learning_starts: 2_000
  learning_rate: 1e-3
  learning_rate_schedule: linear
  tau: 0.02
  n_step: 5
  gamma: 0.998
  normalize_observations: true
log:
  every: 10_000
eval:
  every: 125_000
  episodes: 50
  num_envs: 25
