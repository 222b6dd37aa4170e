# Needs the minigrid extra.
_target_: rl.envs.minigrid.make_minigrid
id: MiniGrid-DoorKey-5x5-v0
mission: true  # Add the mission's words to the observation, in tasks where the mission varies.
kwargs: {}
