# @package _global_
# The envs are batched in torch, on the learner's device. Without a GPU, they run on the CPU.
vec:
  _target_: rl.vec.device.make_device_envs
  num_envs: 1024
  # Cut the first episodes short at random, so that the sub-envs do not all reach their time limit together.
  # A TorchSimulator counts its episodes' steps itself, and needs a stagger() method for this.
  stagger: true
log:
  every: 20_000
eval:
  every: 500_000
checkpoint:
  every: 5_000_000
