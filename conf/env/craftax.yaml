# Needs the craftax extra, and vec=gpu.
_target_: rl.envs.jax.craftax.Craftax
task: Craftax-Classic-Symbolic-v1  # Or Craftax-Symbolic-v1. Each also has a version with Pixels, for net=cnn.
kwargs: {}                         # Fields of EnvParams or StaticEnvParams, as in +env.kwargs.day_length=100.
