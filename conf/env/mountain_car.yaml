_target_: rl.envs.gym.make_gym
id: MountainCar-v0
kwargs: {}
