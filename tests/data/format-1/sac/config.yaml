seed: 0
total_steps: 250
device: auto
threads: 1
compile: false
num_workers: 0
policy_lag: 0
worker_timeout: 600
resume: null
repeat: null
check_env: false
preset: pendulum/sac
log:
  every: 100
eval:
  every: 100
  episodes: 2
  num_envs: 2
  max_steps: 10000
  process: null
checkpoint:
  every: 50000
  keep: 1
  buffer: true
net:
  _target_: rl.nets.MLP
  hidden:
  - 8
  activation: relu
env:
  _target_: rl.envs.gym.make_gym
  id: Pendulum-v1
  kwargs:
    max_episode_steps: 23
vec:
  _target_: rl.vec.host.HostEnvs
  backend: sync
  num_envs: 2
buffer:
  _target_: rl.buffers.prioritized.PrioritizedBuffer
  capacity: 200
  storage: auto
  alpha: 0.6
  beta: 0.4
  final_beta: 1.0
  epsilon: 1.0e-06
agent:
  _target_: rl.agents.sac.SAC
  critics: 2
  temperature: 0.3
  learn_temperature: true
  target_entropy: null
  tau: 0.02
  rollout_steps: 8
  replay_ratio: 0.125
  learning_starts: 50
  batch_size: 16
  n_step: 2
  gamma: 0.98
  learning_rate: 0.002
  learning_rate_schedule: linear
  max_grad_norm: null
  normalize_observations: false
logger:
  _target_: rl.loggers.Logger
