# @package _global_
# With more updates for each step, some seeds learn to hover before they have seen a soft landing.
preset: lunar_lander_continuous/sac
total_steps: 250_000
vec:
  num_envs: 16
net:
  hidden: [128, 128]
agent:
  replay_ratio: 0.1
  rollout_steps: 5
  learning_starts: 10_000
  learning_rate: 1e-3
  learning_rate_schedule: linear
  tau: 0.02
  n_step: 3
  normalize_observations: true
log:
  every: 10_000
eval:
  every: 125_000
  episodes: 50
  num_envs: 25
