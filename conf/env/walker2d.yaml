# Needs the mujoco extra.
_target_: rl.envs.gym.make_gym
id: Walker2d-v5
kwargs: {}
