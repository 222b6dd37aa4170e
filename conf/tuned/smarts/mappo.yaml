# @package _global_
defaults:
  - smarts/ippo
  - _self_

preset: smarts/mappo
