# Hindsight replay, for envs with Gymnasium-Robotics' goal interface.
defaults:
  - uniform
  - _self_

_target_: rl.buffers.hindsight.HindsightBuffer
strategy: future   # New goals come from later in the episode. Or: final, or episode for anywhere in it.
goals_per_step: 4  # New goals in a batch for each real one.
info_keys: []      # What the env's compute_reward and compute_terminated read from the info.
