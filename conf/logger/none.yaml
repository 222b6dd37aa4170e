_target_: rl.loggers.Logger
