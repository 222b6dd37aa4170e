_target_: hydra_plugins.manyfold.Grid
params: null          # Overrides, as KEY: VALUES. The command line's beat them.
max_batch_size: null  # Hand the launcher so many jobs at a time. null: all.
