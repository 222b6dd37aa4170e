# @package _global_
# The envs are batched in torch, on the learner's device. Without a GPU that is the CPU.
vec:
  _target_: rl.vec.device.make_device_envs
  num_envs: 1024
  stagger: true  # Cut the first episodes short at random, so that sub-envs share no clock. Not for a TorchSimulator.
log:
  every: 20_000
eval:
  every: 500_000
checkpoint:
  every: 5_000_000
