# @package _global_
# For one env on a CPU: far smaller networks and batches than the paper's, and a higher rate.
preset: half_cheetah/flashsac
total_steps: 100_000
net:
  width: 64
  blocks: 1
critic_net:
  width: 128
vec:
  num_envs: 1
agent:
  batch_size: 128
  n_step: 1
  gamma: 0.98
  learning_starts: 5_000
  learning_rate: 7e-4
  learning_rate_schedule: linear
log:
  every: 5_000
eval:
  every: 20_000
  episodes: 10
