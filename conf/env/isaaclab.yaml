# Needs the isaaclab extra, Python 3.12 and vec=gpu.
_target_: rl.envs.robots.isaaclab.IsaacLab
task: Isaac-Velocity-Flat-UnitreeGo2  # For a task that a module of yours registers, write module:NAME.
cfg: {}             # Changes to the task's config, as in +env.cfg.episode_length_s=10.
presets: []         # Isaac Lab's own presets, as in env.presets=[newton_mjwarp].
clip_actions: null  # Clip actions to this size. null: as the task's config for rsl_rl says.
action_bound: null  # Give the actions bounds of this size, which SAC and TD3 need. null: the task's own.
curriculum_step: 0  # The task's common_step_counter at the start, which sets its curriculum's stage.
