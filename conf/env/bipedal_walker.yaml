# Needs the box2d extra.
_target_: rl.envs.gym.make_gym
id: BipedalWalker-v3
kwargs: {}
