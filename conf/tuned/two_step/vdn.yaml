# @package _global_
preset: two_step/vdn
total_steps: 10_000
net:
  hidden: [64]
  activation: relu
agent:
  memory: 0
  sequence_length: 2
  final_epsilon: 1.0  # As in the paper: every joint action is seen equally often.
  replay_ratio: 0.5
  target_period: 100
buffer:
  capacity: 1_500
