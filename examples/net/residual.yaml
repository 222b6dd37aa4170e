_target_: residual_sac.residual
width: 64
blocks: 1
