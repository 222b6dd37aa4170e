# Needs the mpe extra, and a multi-agent algorithm, such as mappo.
# env.kwargs go to the scenario, as in +env.kwargs.N=5.
_target_: rl.envs.mpe.make_mpe
scenario: simple_spread
kwargs: {}
batched:
  _target_: rl.envs.spread.batched_mpe
  scenario: ${..scenario}
  kwargs: ${..kwargs}
