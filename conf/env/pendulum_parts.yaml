# Pendulum with a Dict observation, so that agent.actor_keys=[angle] can hide the velocity.
_target_: rl.envs.wrappers.Split
entries:
  angle: [0, 1]
  velocity: [2]
env:
  _target_: rl.envs.gym.make_gym
  id: Pendulum-v1
  kwargs: {}
batched:
  _target_: rl.envs.classic.InParts
  id: ${..env.id}
  entries: ${..entries}
  kwargs: ${..env.kwargs}
