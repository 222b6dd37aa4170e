_target_: rl.nets.Transformer
window: 64  # The earlier steps that each layer attends to.
layers: 1
heads: 4
