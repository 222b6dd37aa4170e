# @package _global_
preset: gpu/pendulum/flashsac
total_steps: 300_000
agent:
  rollout_steps: 4
  replay_ratio: 0.0078125  # Eight updates for each step of the 1,024 envs.
  learning_starts: 10_000
eval:
  every: 100_000
