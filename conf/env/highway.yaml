# Needs the highway extra.
_target_: rl.envs.highway.make_highway
id: highway-fast-v0
num_agents: 1  # Controlled vehicles. With more than one, each vehicle gets a separate reward.
config: {}     # Keys of highway-env's config, as in +env.config.lanes_count=4.
