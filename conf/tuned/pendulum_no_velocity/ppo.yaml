# @package _global_
# For each shipped memory_net. The initial state decides most of a return, so evaluation takes 100 episodes.
preset: pendulum_no_velocity/ppo
total_steps: 98_000
net:
  hidden: []
vec:
  num_envs: 8
agent:
  memory: 32
  memory_head: [64, 64]
  sequence_length: 20
  rollout_steps: 200  # An episode's length, so that each round has a swing-up from every sub-env.
  minibatch_size: 200
  epochs: 10
  learning_rate: 2e-3
  learning_rate_schedule: linear
  log_std_init: -0.3
  # With less entropy or a shorter horizon, some seeds lean to one side at the bottom, and never swing up.
  entropy_coef: 0.03
  gamma: 0.98
  gae_lambda: 0.9
eval:
  episodes: 100
  num_envs: 50
