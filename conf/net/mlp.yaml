_target_: rl.nets.MLP
hidden: [64, 64]
activation: tanh  # tanh, relu, elu or silu
