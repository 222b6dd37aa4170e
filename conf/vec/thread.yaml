# Each sub-env steps in a separate thread. Use this for simulators that release the GIL or wait for one another.
_target_: rl.vec.host.HostEnvs
backend: thread
num_envs: 4
timeout: 120  # Seconds before a step counts as hung. null: no limit.
