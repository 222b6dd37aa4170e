_target_: corridor_jax.JaxCorridor  # Needs the jax extra, and vec=gpu.
