# HalfCheetah, Hopper or Walker2d with all sub-envs stepped in one MuJoCo call. Needs the mujoco extra.
_target_: rl.vec.mujoco.MujocoEnvs
num_envs: 4
num_threads: null  # null: the usable cores, divided among the workers.
