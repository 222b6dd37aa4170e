_target_: rl.envs.gym.make_gym
id: Acrobot-v1
kwargs: {}
