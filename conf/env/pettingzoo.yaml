# Any parallel env of PettingZoo's registry, as in env=pettingzoo env.id=sisl/pursuit-v6 agent=ippo,
# or any module with a parallel_env, such as mpe2.simple_line_v2.
# +env.kwargs.NAME=VALUE passes an argument to the env's constructor.
_target_: rl.envs.teams.make_pettingzoo
id: ???
kwargs: {}
