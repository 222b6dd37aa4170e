# @package _global_
preset: gpu/harvest/ippo
total_steps: 400_000
vec:
  num_envs: 64
agent:
  rollout_steps: 32
eval:
  every: 200_000
