# Any Gymnasium id, as in env=gym env.id=Taxi-v4 or env.id=my_module:MyEnv-v0.
# +env.kwargs.NAME=VALUE reaches its constructor.
_target_: rl.envs.gym.make_gym
id: ???
kwargs: {}
frame_stack: 1      # Observe the last so many observations. A replay buffer stores each once.
action_mask: false  # Put info["action_mask"], or what action_masks() gives, into the observation.
