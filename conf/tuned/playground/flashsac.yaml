# @package _global_
# Tuned on CartpoleBalance alone, to be quick on a CPU. For a robot, use tuned=legged/flashsac.
preset: playground/flashsac
total_steps: 190_000
net:
  width: 32
  blocks: 1
critic_net:
  width: 32
vec:
  num_envs: 128
agent:
  rollout_steps: 8
  replay_ratio: 0.03125
  learning_starts: 5_000
  batch_size: 256
  tau: 0.05
  learning_rate: 3e-3
  learning_rate_schedule: linear
