_target_: gymnasium.wrappers.TimeLimit
max_episode_steps: 50
env:
  _target_: corridor.Corridor
  length: 10
batched:  # Optional: what vec=gpu trains on. Evaluation uses the env above.
  _target_: corridor_batched.BatchedCorridor
  length: ${env.env.length}
  max_episode_steps: ${env.max_episode_steps}
