# The sub-envs step one after another, in the process that collects rollouts.
_target_: rl.vec.host.HostEnvs
backend: sync
num_envs: 4
