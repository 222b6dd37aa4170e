# @package _global_
defaults:
  - /tuned_vec/gpu/pendulum/ppo
  - _self_

preset: gpu/pendulum_parts/ppo
agent:
  learning_rate_schedule: constant
  entropy_coef: 0.0
  gamma: 0.97
