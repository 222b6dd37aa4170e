# @package _global_
# Tuned on CartpoleBalance alone, to be quick on a CPU. Harder tasks need more envs and steps, and a wider network.
preset: playground/ppo
total_steps: 1_000_000
vec:
  num_envs: 128
agent:
  rollout_steps: 64
  minibatch_size: 1024
  epochs: 5
  learning_rate: 3e-3
  learning_rate_schedule: linear
