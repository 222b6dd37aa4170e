# The QMIX paper's game for two agents.
_target_: rl.envs.two_step.TwoStepGame
