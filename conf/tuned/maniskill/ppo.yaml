# @package _global_
# The settings of ManiSkill's own PPO baseline, for its tabletop tasks of 50 steps.
preset: maniskill/ppo
total_steps: 10_000_000
net:
  hidden: [256, 256, 256]
agent:
  rollout_steps: 50
  epochs: 4
  num_minibatches: 32
  target_kl: 0.1
  gamma: 0.8
  gae_lambda: 0.9
  log_std_init: -0.5
  normalize_observations: false
  normalize_rewards: false
