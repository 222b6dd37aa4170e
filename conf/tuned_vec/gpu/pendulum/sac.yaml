# @package _global_
preset: gpu/pendulum/sac
total_steps: 400_000
agent:
  rollout_steps: 1
  replay_ratio: 0.016
  learning_starts: 10_000
eval:
  every: 100_000
