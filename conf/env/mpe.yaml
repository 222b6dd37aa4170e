# Needs the mpe extra, and an agent for teams, such as mappo. +env.kwargs.N=5 reaches the scenario.
_target_: rl.envs.mpe.make_mpe
scenario: simple_spread
kwargs: {}
batched:
  _target_: rl.envs.spread.batched_mpe
  scenario: ${..scenario}
  kwargs: ${..kwargs}
