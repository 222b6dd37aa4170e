_target_: rl.envs.gym.make_gym
id: Pendulum-v1
kwargs: {}
