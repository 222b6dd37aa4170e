# @package _global_
# The paper's run for a GPU simulator: tuned=legged/flashsac. The agent's own defaults have the rest.
preset: legged/flashsac
total_steps: 50_000_000
agent:
  learning_starts: 100_000
buffer:
  capacity: 10_000_000
