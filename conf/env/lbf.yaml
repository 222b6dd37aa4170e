# Needs the lbf extra, and an agent for teams, such as mappo.
_target_: rl.envs.lbf.Foraging
id: Foraging-8x8-2p-2f-coop-v3
kwargs: {}
batched:
  _target_: rl.envs.foraging.BatchedForaging
  id: ${..id}
  kwargs: ${..kwargs}
