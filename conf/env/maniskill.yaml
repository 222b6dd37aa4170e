# Needs the maniskill extra, and vec=gpu.
_target_: rl.envs.robots.maniskill.ManiSkill
task: PickCube-v1          # For a task that a module of yours registers, write module:NAME.
kwargs: {}                 # For the task's constructor, as in +env.kwargs.control_mode=pd_ee_delta_pos.
ignore_terminations: true  # Go on after a success. If it ended the episode, a dense reward would pay to delay it.
