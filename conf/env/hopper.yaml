# Needs the mujoco extra.
_target_: rl.envs.gym.make_gym
id: Hopper-v5
kwargs: {}
