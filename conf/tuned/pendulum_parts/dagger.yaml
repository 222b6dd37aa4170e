# @package _global_
preset: pendulum_parts/dagger
total_steps: 50_000
net:
  activation: relu
vec:
  num_envs: 4
agent:
  # A whole episode: the sub-envs start together, and in a round with no swing-up the student would forget it.
  rollout_steps: 200
  sequence_length: 8
  epochs: 8
  num_minibatches: 10
  learning_rate: 5e-3
  log_std_init: -2.0
eval:
  episodes: 100
  num_envs: 50
