# @package _global_
preset: gpu/pendulum/ppo
total_steps: 300_000
agent:
  rollout_steps: 8
  minibatch_size: 512
  epochs: 3
  learning_rate: 1e-2
  clip_range: 0.4
  gamma: 0.97
  gae_lambda: 0.9
  entropy_coef: 0.0
eval:
  every: 100_000
