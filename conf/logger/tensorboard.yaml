# Writes RUN_DIR/tensorboard. Needs the tensorboard extra.
_target_: rl.loggers.tensorboard.TensorBoardLogger
