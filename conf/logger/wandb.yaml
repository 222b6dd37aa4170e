_target_: rl.loggers.wandb.WandbLogger
project: null  # null: WANDB_PROJECT, or "manyfold".
entity: null
group: null    # null: one group for the runs that differ only in the seed.
name: null     # null: ENV-AGENT-seedN.
tags: []
mode: null     # online, offline or disabled. null: W&B's own setting, or online if there is a login.
timeout: 15    # Seconds for the server to accept the run, and to take its last rows. Then it goes offline.
