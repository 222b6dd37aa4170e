# In a file of its own, since a choice in config.yaml would beat that of a sweep or experiment file.
defaults:
  - override hydra/sweeper: grid
