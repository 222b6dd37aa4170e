# @package _global_
# The settings of Schulman et al. (2017), not tuned here.
preset: atari/ppo
total_steps: 10_000_000
vec:
  num_envs: 8
agent:
  rollout_steps: 128
  minibatch_size: 256
  epochs: 4
  learning_rate: 2.5e-4
  learning_rate_schedule: linear
  clip_range: 0.1
  entropy_coef: 0.01
  normalize_rewards: false
log:
  every: 10_000
eval:
  every: 500_000
  episodes: 8
checkpoint:
  every: 500_000
