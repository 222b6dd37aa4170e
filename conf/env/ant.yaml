# Needs the mujoco extra.
_target_: rl.envs.gym.make_gym
id: Ant-v5
kwargs: {}
