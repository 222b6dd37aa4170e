# @package _global_
# For each shipped memory_net. The initial state decides most of a return, so evaluation takes 100 episodes.
preset: pendulum_no_velocity/ppo
total_steps: 99_000
net:
  hidden: [32]
  activation: relu
vec:
  num_envs: 8
agent:
  memory: 32
  sequence_length: 8
  rollout_steps: 128
  minibatch_size: 256
  epochs: 10
  learning_rate: 4e-3
  learning_rate_schedule: linear
  entropy_coef: 0.01
  gamma: 0.95
  gae_lambda: 0.9
eval:
  episodes: 100
  num_envs: 50
