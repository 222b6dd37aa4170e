# @package _global_
defaults:
  - /tuned_vec/gpu/harvest/ippo
  - _self_

preset: gpu/cleanup/ippo
agent:
  rollout_steps: 64
