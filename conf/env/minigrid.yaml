# Needs the minigrid extra.
_target_: rl.envs.minigrid.make_minigrid
id: MiniGrid-DoorKey-5x5-v0
mission: true  # Show the mission's words, in tasks where it can vary.
kwargs: {}
