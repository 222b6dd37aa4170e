# Pendulum with its velocity hidden, so an agent needs memory.
_target_: rl.envs.wrappers.Hidden
shown: [0, 1]
env:
  _target_: rl.envs.gym.make_gym
  id: Pendulum-v1
