# The network of Mnih et al. (2015). Each image has its own convolutions; other fields join them before the MLP.
_target_: rl.nets.CNN
convolutions: [[32, 8, 4], [64, 4, 2], [64, 3, 1]]  # Channels, kernel, stride.
hidden: [512]
activation: relu
