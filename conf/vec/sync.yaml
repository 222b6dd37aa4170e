# The sub-envs step in turn, in the collector's process.
_target_: rl.vec.host.HostEnvs
backend: sync
num_envs: 4
