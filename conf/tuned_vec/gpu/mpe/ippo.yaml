# @package _global_
preset: gpu/mpe/ippo
total_steps: 1_500_000
net:
  hidden: [128, 128]
vec:
  num_envs: 512
agent:
  rollout_steps: 16
  minibatch_size: 2048
  epochs: 3
  learning_rate: 3e-3
log:
  every: 100_000
eval:
  every: 500_000
checkpoint:
  every: 2_000_000
