_target_: rl.nets.MLP
hidden: [256, 256]
activation: relu
