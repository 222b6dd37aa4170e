# @package _global_
# A short run of symbolic Craftax-Classic that suits a CPU. Papers train for up to a billion steps.
preset: craftax/ppo
total_steps: 250_000
net:
  hidden: [128, 128]
vec:
  num_envs: 64
agent:
  rollout_steps: 32
  minibatch_size: 512
  epochs: 4
  learning_rate: 2e-3
  learning_rate_schedule: linear
  gae_lambda: 0.8
  entropy_coef: 0.01
  normalize_observations: false  # They lie in [0, 1], and a rare block would become a huge number.
eval:
  episodes: 128
  stochastic: true  # A greedy policy repeats an action that changes nothing.
