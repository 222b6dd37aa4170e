# For images of a few cells, as gridworlds have.
_target_: rl.nets.CNN
convolutions: [[16, 3, 2]]
hidden: [64]
activation: relu
