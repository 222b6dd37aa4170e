# @package _global_
defaults:
  - /tuned/edition_1/harvest/ippo
  - _self_

preset: cleanup/mappo
