# Needs the lbf extra, and a multi-agent algorithm, such as mappo.
_target_: rl.envs.lbf.Foraging
id: Foraging-8x8-2p-2f-coop-v3
kwargs: {}
batched:
  _target_: rl.envs.foraging.BatchedForaging
  id: ${..id}
  kwargs: ${..kwargs}
