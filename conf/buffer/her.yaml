# Hindsight replay, for envs with Gymnasium-Robotics' goal interface.
defaults:
  - uniform
  - _self_

_target_: rl.buffers.hindsight.HindsightBuffer
strategy: future   # Where relabelled goals come from: future (later in the episode), final, or episode (any step).
goals_per_step: 4  # Relabelled goals in a batch for each real goal.
info_keys: []      # The info keys that the env's compute_reward and compute_terminated read.
