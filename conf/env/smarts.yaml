# Needs the smarts extra (1 GB), and an agent for teams, such as mappo.
_target_: rl.envs.smarts.Smarts
scenario: lane_drop     # Or the folder of a built scenario.
num_agents: 3
max_episode_steps: 200  # Of 0.1 s each.
odometer: true          # A car sees the metres that it has driven. false: only those of the last step.
