# A cue that must be named after `delay` steps, so an agent needs a long memory.
_target_: rl.envs.cue.Cue
delay: 50
