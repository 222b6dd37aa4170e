# The default sweeper. If config.yaml chose it directly, no sweep or experiment file could choose another.
defaults:
  - override hydra/sweeper: grid
