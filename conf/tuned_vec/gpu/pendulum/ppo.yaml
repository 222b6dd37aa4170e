# @package _global_
preset: gpu/pendulum/ppo
total_steps: 300_000
agent:
  rollout_steps: 8
  minibatch_size: 512
  epochs: 3
  learning_rate: 1e-2
  learning_rate_schedule: linear
  clip_range: 0.4
  # With less entropy or a shorter horizon, about one seed in twenty ends below -200.
  entropy_coef: 0.03
  gamma: 0.98
  gae_lambda: 0.9
eval:
  every: 100_000
