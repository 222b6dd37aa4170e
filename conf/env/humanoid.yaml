# Needs the mujoco extra.
_target_: rl.envs.gym.make_gym
id: Humanoid-v5
kwargs: {}
