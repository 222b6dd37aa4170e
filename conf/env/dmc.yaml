# Needs the dmc extra. +env.kwargs.time_limit=5 reaches the task.
_target_: rl.envs.dmc.make_dmc
task: cartpole-swingup  # DOMAIN-TASK, such as walker-walk or ball_in_cup-catch.
kwargs: {}
