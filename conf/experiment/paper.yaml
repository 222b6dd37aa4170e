# @package _global_
# How a paper pins a result: python train.py -m experiment=paper seed=0,1,2,3,4
# This file sets every value that matters, so that retuning a preset or a default cannot change the result.
defaults:
  - override /env: pendulum
  - override /vec: sync
  - override /agent: ppo
  - override /net: mlp

total_steps: 96_000
compile: false
threads: 1
vec:
  num_envs: 4
net:
  hidden: [64, 64]
  activation: relu
agent:
  rollout_steps: 200
  epochs: 8
  minibatch_size: 200
  learning_rate: 4e-3
  learning_rate_schedule: linear
  clip_range: 0.2
  gamma: 0.97
  gae_lambda: 0.8
  value_coef: 0.5
  entropy_coef: 0.01
  max_grad_norm: 0.5
  log_std_init: 0.0
  normalize_advantages: true
  normalize_observations: true
  normalize_rewards: true
eval:
  episodes: 100
