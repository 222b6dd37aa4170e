# A goal env that takes buffer=her to learn.
_target_: rl.envs.bit_flipping.BitFlipping
bits: 15
