# @package _global_
# The initial state decides most of a Pendulum episode's return, so evaluation takes 100 episodes.
preset: pendulum/ppo
total_steps: 96_000
net:
  activation: relu
agent:
  rollout_steps: 200
  minibatch_size: 200
  epochs: 8
  learning_rate: 4e-3
  learning_rate_schedule: linear
  # With less entropy or a shorter horizon, about one seed in thirty forgets how to swing up from the bottom.
  entropy_coef: 0.03
  gamma: 0.98
  gae_lambda: 0.9
eval:
  episodes: 100
  num_envs: 100
