# The network of Young and Tian (2019).
_target_: rl.nets.CNN
convolutions: [[16, 3, 1]]
hidden: [128]
activation: relu
