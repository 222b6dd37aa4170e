# @package _global_
# For one env on a CPU: far smaller networks and batches than the paper's, and a higher rate.
preset: half_cheetah/flashsac
total_steps: 100_000
net:
  width: 48
  blocks: 1
critic_net:
  width: 64
vec:
  num_envs: 1
agent:
  batch_size: 128
  n_step: 1
  learning_rate: 8e-4
  learning_rate_schedule: cosine
log:
  every: 5_000
eval:
  every: 20_000
  episodes: 10
