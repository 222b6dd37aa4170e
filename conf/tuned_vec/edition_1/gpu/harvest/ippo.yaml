# @package _global_
preset: gpu/harvest/ippo
total_steps: 200_000
vec:
  num_envs: 64
agent:
  rollout_steps: 32
