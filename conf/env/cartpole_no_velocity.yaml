# CartPole with both velocities hidden, so an agent needs memory.
_target_: rl.envs.wrappers.Hidden
shown: [0, 2]
env:
  _target_: rl.envs.gym.make_gym
  id: CartPole-v1
