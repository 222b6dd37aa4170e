_target_: rl.envs.gym.make_gym
id: CartPole-v1
kwargs: {}
