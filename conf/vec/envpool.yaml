# EnvPool's C++ version of the env. Needs the envpool extra.
_target_: rl.vec.envpool.EnvPoolEnvs
num_envs: 4
num_threads: null  # null: the usable cores, divided among the workers.
