# Needs the highway extra.
_target_: rl.envs.highway.make_highway
id: highway-fast-v0
num_agents: 1  # More make a team, in which each vehicle has its own reward.
config: {}     # Keys of highway-env's own config, as in +env.config.lanes_count=4.
