# @package _global_
# Not tuned.
preset: half_cheetah/crossq
total_steps: 100_000
critic_net:
  hidden: [256, 256]  # The paper's width of 2,048 is too slow for a CPU.
vec:
  num_envs: 1
agent:
  rollout_steps: 4
log:
  every: 5_000
eval:
  every: 20_000
  episodes: 10
