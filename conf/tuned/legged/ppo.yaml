# @package _global_
# rsl_rl's usual settings for legged robots, on any simulator and any number of envs: tuned=legged/ppo
preset: legged/ppo
total_steps: 150_000_000  # About 1,500 rounds of 4,096 envs.
net:
  hidden: [512, 256, 128]
  activation: elu
  output_gain: null  # Weights start as in nn.Linear, and not orthogonal.
optimizer:
  eps: 1e-8
agent:
  rollout_steps: 24
  epochs: 5
  num_minibatches: 4
  learning_rate: 1e-3
  learning_rate_schedule: adaptive
  desired_kl: 0.01
  clip_range: 0.2
  value_clip_range: 0.2
  gamma: 0.99
  gae_lambda: 0.95
  value_coef: 1.0
  entropy_coef: 0.01
  max_grad_norm: 1.0
  separate_grad_norms: true
  log_std_init: 0.0
  advantage_statistics: rollout
  normalize_observations: true
  normalize_rewards: false
  sequence_length: 24
