# FlashSAC's actor. It has batch normalisation, so it suits agents that learn from large, shuffled batches.
_target_: rl.nets.UnitResidual
width: 128
blocks: 2
