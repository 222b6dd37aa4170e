# @package _global_
preset: cartpole_no_velocity/ppo
total_steps: 80_000
net:
  hidden: []
vec:
  num_envs: 16
agent:
  memory: 32
  sequence_length: 8
  rollout_steps: 64
  minibatch_size: 256
  epochs: 8
  learning_rate: 3e-3
  learning_rate_schedule: linear
  gamma: 0.98
  gae_lambda: 0.9
eval:
  num_envs: 20
