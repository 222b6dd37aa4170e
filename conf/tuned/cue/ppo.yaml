# @package _global_
# For memory_net=transformer, which attends to the cue although a gradient flows back through only 16 steps.
preset: cue/ppo
total_steps: 200_000
net:
  hidden: []
vec:
  num_envs: 32
agent:
  memory: 16
  sequence_length: 16
  rollout_steps: 64
  minibatch_size: 512
  epochs: 4
  learning_rate: 3e-3
  learning_rate_schedule: linear
  entropy_coef: 0.01
eval:
  episodes: 100
  num_envs: 50
