_target_: rl.envs.gym.make_gym
id: MountainCarContinuous-v0
kwargs: {}
