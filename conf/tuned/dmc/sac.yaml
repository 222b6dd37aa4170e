# @package _global_
# Tuned on cartpole-swingup alone. Harder tasks need more steps, and a wider network.
preset: dmc/sac
total_steps: 100_000
net:
  hidden: [128, 128]
agent:
  rollout_steps: 8
  replay_ratio: 0.5
  learning_starts: 2_000
  n_step: 5
  tau: 0.02
  learning_rate: 2e-3
  learning_rate_schedule: linear
  temperature: 0.1
eval:
  episodes: 10
