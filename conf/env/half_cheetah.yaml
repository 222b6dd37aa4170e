# Needs the mujoco extra.
_target_: rl.envs.gym.make_gym
id: HalfCheetah-v5
kwargs: {}
