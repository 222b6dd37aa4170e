# Any module with a parallel_env, as in env=pettingzoo env.id=pettingzoo.sisl.pursuit_v4 agent=ippo.
# +env.kwargs.NAME=VALUE reaches it.
_target_: rl.envs.teams.make_pettingzoo
id: ???
kwargs: {}
