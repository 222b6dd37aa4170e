# SimBa's actor. The paper's critic has critic_net.width=512 critic_net.blocks=2, and it normalises observations.
_target_: rl.nets.Residual
width: 128
blocks: 1
