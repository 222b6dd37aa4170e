# For a vector env from another library: env._target_ takes num_envs and returns a gymnasium.vector.VectorEnv.
# An env that is chosen by env.id runs in Gymnasium's SyncVectorEnv.
_target_: rl.vec.external.ExternalEnvs
num_envs: 4
autoreset_mode: null  # next_step, same_step or disabled. null: the mode in the vector env's metadata.
