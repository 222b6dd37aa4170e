# Any Gymnasium id, as in env=gym env.id=Taxi-v4 or env.id=my_module:MyEnv-v0.
# +env.kwargs.NAME=VALUE passes an argument to the env's constructor.
_target_: rl.envs.gym.make_gym
id: ???
kwargs: {}
frame_stack: 1      # How many of the latest observations to stack. A replay buffer stores each only once.
action_mask: false  # Add info["action_mask"], or the result of action_masks(), to the observation.
