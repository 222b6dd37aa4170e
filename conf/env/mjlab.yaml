# Needs the mjlab extra, and vec=gpu.
_target_: rl.envs.robots.mjlab.Mjlab
task: Mjlab-Velocity-Flat-Unitree-Go1  # For a task that a module of yours registers, write module:NAME.
cfg: {}             # Changes to the task's config, as in +env.cfg.rewards.action_rate_l2.weight=-0.2.
clip_actions: null  # Clip actions to this size. null: as the task's config for rsl_rl says.
action_bound: null  # Give the actions bounds of this size, which SAC and TD3 need. null: unbounded.
curriculum_step: 0  # The task's common_step_counter at the start, which sets its curriculum's stage.
