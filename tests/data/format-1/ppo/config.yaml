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
preset: pendulum/ppo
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
  num_envs: 4
buffer:
  _target_: rl.buffers.uniform.UniformBuffer
  capacity: null
  storage: auto
agent:
  _target_: rl.agents.ppo.PPO
  rollout_steps: 16
  epochs: 2
  minibatch_size: 16
  learning_rate: 0.004
  learning_rate_schedule: linear
  clip_range: 0.2
  clip_range_schedule: constant
  target_kl: null
  gamma: 0.97
  gae_lambda: 0.8
  value_coef: 0.5
  entropy_coef: 0.01
  max_grad_norm: 0.5
  log_std_init: 0.0
  normalize_advantages: true
  normalize_observations: true
  normalize_rewards: true
logger:
  _target_: rl.loggers.Logger
