# Each child process steps some of the sub-envs, and writes the results to shared memory.
_target_: rl.vec.host.HostEnvs
backend: subproc
num_envs: 4
num_processes: null  # null: the usable cores, divided among the workers.
timeout: 120         # Seconds before a step counts as hung. null: no limit.
max_restarts: 0      # How many crashed or hung processes to replace before the run fails.
