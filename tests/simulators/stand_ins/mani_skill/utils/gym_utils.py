def find_max_episode_steps_value(env):
    return env.unwrapped.limit
