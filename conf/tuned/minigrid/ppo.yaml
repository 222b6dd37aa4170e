# @package _global_
# Tuned on DoorKey-5x5 alone.
preset: minigrid/ppo
total_steps: 150_000
vec:
  num_envs: 8
agent:
  rollout_steps: 128
  minibatch_size: 256
  epochs: 4
  learning_rate: 1e-3
  entropy_coef: 0.01
eval:
  episodes: 50
