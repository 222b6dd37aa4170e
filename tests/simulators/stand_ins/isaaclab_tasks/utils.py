import gymnasium


def resolve_task_config(task_name, agent_cfg_entry_point, play_mode=False, overrides=None):
    assert overrides is not None, "This would read sys.argv."
    entries = gymnasium.spec(task_name).kwargs
    env_cfg = entries["env_cfg_entry_point"]()
    for override in overrides:
        if override != "presets=rough":
            raise ValueError(f"Unknown preset(s): {override.partition('=')[2]}")
        env_cfg.rough = True
    return env_cfg, entries[agent_cfg_entry_point]() if agent_cfg_entry_point else None
