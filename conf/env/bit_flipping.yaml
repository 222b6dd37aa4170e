# A goal-conditioned env with sparse rewards. Agents need buffer=her to learn it.
_target_: rl.envs.bit_flipping.BitFlipping
bits: 15
