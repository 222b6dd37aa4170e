# @package _global_
defaults:
  - /tuned_vec/gpu/pendulum/sac
  - _self_

preset: gpu/pendulum_parts/sac
