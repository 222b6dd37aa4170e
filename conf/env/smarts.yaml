# Needs the smarts extra (1 GB), and a multi-agent algorithm, such as mappo.
_target_: rl.envs.smarts.Smarts
scenario: lane_drop     # Or the folder of a built scenario.
num_agents: 3
max_episode_steps: 200  # A step simulates 0.1 s.
odometer: true          # A car observes the total distance that it has driven. false: only the last step's.
