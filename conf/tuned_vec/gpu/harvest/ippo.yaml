# @package _global_
preset: gpu/harvest/ippo
vec:
  num_envs: 64
agent:
  rollout_steps: 32
