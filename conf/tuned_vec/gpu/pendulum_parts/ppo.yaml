# @package _global_
defaults:
  - /tuned_vec/gpu/pendulum/ppo
  - _self_

preset: gpu/pendulum_parts/ppo
