# @package _global_
# For one env on a CPU: far smaller networks than the paper's, a higher rate, and twice the updates.
preset: half_cheetah/flashsac
total_steps: 100_000
net:
  width: 64
  blocks: 1
critic_net:
  width: 64
vec:
  num_envs: 1
agent:
  batch_size: 384
  replay_ratio: 2
  n_step: 1
  learning_starts: 5_000
  learning_rate: 1e-3
  learning_rate_schedule: linear
log:
  every: 5_000
eval:
  every: 20_000
  episodes: 10
