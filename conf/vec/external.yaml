# env._target_ takes num_envs and returns any gymnasium.vector.VectorEnv. An env.id gets Gymnasium's SyncVectorEnv.
_target_: rl.vec.external.ExternalEnvs
num_envs: 4
autoreset_mode: null  # next_step, same_step or disabled. null: what the vector env states.
