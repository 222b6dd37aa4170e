# @package _global_
preset: gpu/pendulum_parts/dagger
total_steps: 100_000
vec:
  num_envs: 64
agent:
  rollout_steps: 8
  num_minibatches: 4
