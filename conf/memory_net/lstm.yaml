_target_: rl.nets.LSTM
