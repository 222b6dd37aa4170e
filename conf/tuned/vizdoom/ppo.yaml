# @package _global_
preset: vizdoom/ppo
total_steps: 40_000
net:
  convolutions: [[16, 8, 4], [32, 4, 2]]
  hidden: [128]
vec:
  num_envs: 4
agent:
  rollout_steps: 128
  minibatch_size: 128
  epochs: 4
  learning_rate: 5e-4
  learning_rate_schedule: linear
  entropy_coef: 0.01
  gamma: 0.95
  gae_lambda: 0.9
eval:
  episodes: 50
