# @package _global_
defaults:
  - gpu/harvest/ippo
  - _self_

preset: gpu/cleanup/ippo
agent:
  rollout_steps: 64
