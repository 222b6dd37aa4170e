_target_: rl.loggers.wandb.WandbLogger
project: null  # null: WANDB_PROJECT, or "manyfold".
entity: null
group: null    # null: one group for the runs that differ only in the seed.
name: null     # null: ENV-AGENT-seedN.
tags: []
mode: null     # online, offline or disabled. null: W&B's setting, or online if you are logged in.
timeout: 15    # Seconds to wait for the server at the start and the end. After that, the run is logged offline.
