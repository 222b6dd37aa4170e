# Each sub-env steps in its own thread: for simulators that release the GIL or wait for one another.
_target_: rl.vec.host.HostEnvs
backend: thread
num_envs: 4
timeout: 120  # Seconds before a step counts as hung; null waits for ever.
