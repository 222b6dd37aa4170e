# @package _global_
defaults:
  - override /env: mountain_car_continuous
  - override /vec: gpu

label: PPO with RND
total_steps: 200_000
vec:
  num_envs: 64
agent:
  _target_: rnd_ppo.RNDPPO
  bonus_coef: 1.0
  minibatch_size: 512
  log_std_init: 0.0  # The preset explores with more noise instead.
  gamma: 0.99
