# @package _global_
defaults:
  - legged/ppo
  - _self_

preset: mjlab/ppo
# The tasks that have settings of their own. Any other task gets the value after the comma below.
_tasks:
  Mjlab-Cartpole-Balance: &cartpole
    total_steps: 400_000
    num_envs: 256
    hidden: [64, 64]
    rollout_steps: 32
    normalize: false
  Mjlab-Cartpole-Swingup:
    <<: *cartpole
    total_steps: 4_000_000
total_steps: ${oc.select:_tasks.${env.task}.total_steps,150_000_000}
vec:
  num_envs: ${oc.select:_tasks.${env.task}.num_envs,4096}
net:
  hidden: ${oc.select:_tasks.${env.task}.hidden,[512,256,128]}
agent:
  rollout_steps: ${oc.select:_tasks.${env.task}.rollout_steps,24}
  normalize_observations: ${oc.select:_tasks.${env.task}.normalize,true}
eval:
  every: 5_000_000
