# Needs the dmc extra. env.kwargs go to the task, as in +env.kwargs.time_limit=5.
_target_: rl.envs.dmc.make_dmc
task: cartpole-swingup  # DOMAIN-TASK, such as walker-walk or ball_in_cup-catch.
kwargs: {}
