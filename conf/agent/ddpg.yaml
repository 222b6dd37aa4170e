# @package _global_
defaults:
  - td3
  - _self_

agent:
  critics: 1
  policy_delay: 1
  target_noise: 0.0
