# @package _global_
# One step of an engine changes the return too little for the critics to rank the actions, so with one-step
# returns the lander learns to hover. Longer returns and a longer horizon make it land.
preset: lunar_lander/sac
total_steps: 400_000
vec:
  num_envs: 16
net:
  hidden: [128, 128]
agent:
  rollout_steps: 5
  replay_ratio: 0.1
  n_step: 10
  gamma: 0.997
  tau: 0.02
  temperature: 0.2
  learning_rate: 2e-3
  learning_rate_schedule: linear
  normalize_observations: true
buffer:
  capacity: 100_000
log:
  every: 10_000
eval:
  every: 200_000
  episodes: 50
  num_envs: 25
