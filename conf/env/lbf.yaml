# Needs the lbf extra, and agent=ippo or agent=mappo.
_target_: rl.envs.lbf.Foraging
id: Foraging-8x8-2p-2f-coop-v3
kwargs: {}
