# Child processes each step a block of sub-envs into shared arrays.
_target_: rl.vec.host.HostEnvs
backend: subproc
num_envs: 4
num_processes: null  # null: the usable cores, shared out among the workers.
timeout: 120         # Seconds before a step counts as hung; null waits for ever.
max_restarts: 0      # Crashed or hung children to replace before the run fails.
