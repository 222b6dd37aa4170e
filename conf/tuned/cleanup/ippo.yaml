# @package _global_
defaults:
  - /tuned/harvest/ippo
  - _self_

preset: cleanup/ippo
total_steps: 1_200_000
agent:
  epochs: 1
  gae_lambda: 0.97
eval:
  every: 400_000
  episodes: 16
