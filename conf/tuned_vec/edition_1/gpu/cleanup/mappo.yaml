# @package _global_
defaults:
  - /tuned_vec/edition_1/gpu/harvest/ippo
  - _self_

preset: gpu/cleanup/mappo
