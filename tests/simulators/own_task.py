"""A user's own mjlab task: Go1 with short episodes, frequent pushes and commands, a history and a delay."""

from mjlab.tasks import registry

GO1 = "Mjlab-Velocity-Flat-Unitree-Go1"


def config():
    cfg = registry.load_env_cfg(GO1)
    cfg.episode_length_s = 0.2
    cfg.events["push_robot"].interval_range_s = (0.03, 0.07)
    actor = cfg.observations["actor"]
    actor.enable_corruption, actor.history_length = False, 3  # Noise would be drawn in another order.
    actor.terms["joint_vel"].delay_min_lag = actor.terms["joint_vel"].delay_max_lag = 2
    return cfg


registry.register_mjlab_task("Own-Go1", config(), config(), registry.load_rl_cfg(GO1))
