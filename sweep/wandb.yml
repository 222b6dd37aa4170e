# A search that W&B runs: `wandb sweep sweep/wandb.yml`, then the `wandb agent` command that it prints.
program: train.py
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - env=pendulum
  - ${args_no_hyphens}  # KEY=VALUE, which is what Hydra reads.
method: bayes
run_cap: 30
metric:
  name: eval/return
  goal: maximize
parameters:
  agent.learning_rate:
    distribution: log_uniform_values
    min: 0.0001
    max: 0.01
  agent.gamma:
    min: 0.9
    max: 0.999
  agent.epochs:
    values: [4, 8]
