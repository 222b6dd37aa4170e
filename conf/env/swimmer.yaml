# Needs the mujoco extra.
_target_: rl.envs.gym.make_gym
id: Swimmer-v5
kwargs: {}
