# @package _global_
preset: cartpole/dqn
total_steps: 98_000
net:
  hidden: [64, 64]
agent:
  loss: mse
  replay_ratio: 0.25
  learning_rate_schedule: linear
  rollout_steps: 64
  n_step: 5
  gamma: 0.995  # At 0.99, some seeds let the cart drift off the track.
  learning_rate: 3e-3
  target_period: 128
  final_epsilon: 0.1
  exploration_fraction: 0.16
eval:
  num_envs: 20
