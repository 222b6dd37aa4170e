# @package _global_
preset: pendulum/ppo
total_steps: 96_000
net:
  activation: relu
agent:
  rollout_steps: 200
  minibatch_size: 200
  epochs: 8
  learning_rate: 4e-3
  learning_rate_schedule: linear
  entropy_coef: 0.01
  gamma: 0.97
  gae_lambda: 0.8
eval:
  episodes: 100
  num_envs: 50
