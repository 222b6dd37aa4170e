# @package _global_
# A search over PPO's most sensitive settings: python train.py sweep=ppo_search env=cartpole
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/ppo_search_${hydra.runtime.choices.env}
  sweeper:
    params:
      agent.learning_rate: tag(log, interval(1e-4, 1e-2))
      agent.gamma: interval(0.9, 0.999)
      agent.gae_lambda: interval(0.7, 1)
      agent.epochs: int(interval(2, 10))
      agent.entropy_coef: choice(0, 0.01)
      eval.every: 0
