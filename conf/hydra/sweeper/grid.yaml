_target_: hydra_plugins.manyfold.Grid
params: null          # Overrides, as KEY: VALUES. The command line takes precedence.
max_batch_size: null  # The most jobs to hand the launcher at a time. null: all jobs at once.
