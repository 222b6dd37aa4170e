# Any Gymnasium id, as in env=gym env.id=Taxi-v4 or env.id=my_module:MyEnv-v0.
# +env.kwargs.NAME=VALUE reaches its constructor.
_target_: rl.envs.gym.make_gym
id: ???
kwargs: {}
