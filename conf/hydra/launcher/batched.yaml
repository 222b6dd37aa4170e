_target_: hydra_plugins.manyfold.Batched
size: null  # The most jobs in one batch. null: as many as fit in the memory.
