_target_: rl.loggers.wandb.WandbLogger
project: null  # null: WANDB_PROJECT, or "manyfold".
entity: null
group: null    # null: one group for the runs whose configs differ only in the seed.
name: null     # null: ENV-AGENT-seedN.
tags: []
mode: null     # online, offline or disabled. null: WANDB_MODE, or online if there is an API key.
