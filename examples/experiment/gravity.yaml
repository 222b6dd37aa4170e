# @package _global_
defaults:
  - override /env: pendulum

wrappers:
  upright: {_target_: gravity.Upright}
train_wrappers:
  gravity: {_target_: gravity.RandomGravity, low: 7, high: 13}
  shaping: {_target_: gravity.Shaping, bonus: 0.5}
eval:
  envs:
    light: {kwargs: {g: 5}}
    heavy: {kwargs: {g: 13}}
    crushing: {kwargs: {g: 18}}
