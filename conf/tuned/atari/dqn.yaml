# @package _global_
# Customary settings, not tuned here.
preset: atari/dqn
total_steps: 10_000_000
buffer:
  capacity: 100_000
agent:
  learning_starts: 20_000
  batch_size: 32
  learning_rate: 1e-4
  final_epsilon: 0.01
log:
  every: 10_000
eval:
  every: 500_000
  episodes: 8
checkpoint:
  every: 500_000
