# @package _global_
# Half the paper's layer widths and batch size, to suit a CPU.
preset: half_cheetah/td7
total_steps: 100_000
net:
  hidden: [128, 128]
vec:
  num_envs: 1
agent:
  embedding: 128
  batch_size: 128
  rollout_steps: 4
  learning_starts: 10_000
  learning_rate: 6e-4
  learning_rate_schedule: linear
  assessed_episodes: 0
log:
  every: 5_000
eval:
  every: 20_000
  episodes: 10
