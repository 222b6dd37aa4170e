_target_: torch.optim.RMSprop
alpha: 0.99
eps: 1e-8
weight_decay: 0.0
momentum: 0.0
