# @package _global_
# For VizdoomBasic-v1. With a longer horizon, PPO settles for shooting from where it starts.
preset: vizdoom/ppo
total_steps: 60_000  # At 25,000, a seed may not have learned to aim yet.
env:
  gray: false
  downscale: 4
net:
  convolutions: [[16, 4, 2], [16, 3, 2]]
  hidden: [128]
vec:
  num_envs: 8
agent:
  rollout_steps: 64
  minibatch_size: 128
  epochs: 4
  learning_rate: 1e-3
  learning_rate_schedule: linear
  entropy_coef: 0.02
  gamma: 0.9
  gae_lambda: 0.7
  center_images: true
eval:
  episodes: 50
  every: 0
