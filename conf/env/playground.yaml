# MuJoCo Playground. Needs the playground extra, and vec=gpu.
_target_: rl.envs.jax.playground.Playground
task: CartpoleBalance  # Or WalkerWalk, Go1JoystickFlatTerrain, ... For one that your module registers: module:NAME.
kwargs: {}             # Keys of the task's config, as in +env.kwargs.action_repeat=2.
