# Needs the sweep extra. A trial's score is the mean over its seeds of the metric's final value.
_target_: hydra_plugins.manyfold.Search
params: null                  # Overrides, as KEY: VALUES. The command line's beat them.
metric: eval/return           # Any that is logged, such as eval/success_rate.
direction: maximize           # or minimize
n_trials: 20                  # In all. Give more to continue a study.
n_jobs: 1                     # Trials at a time, for a parallel launcher.
seeds: [100, 101, 102]        # A trial runs them in turn, and may be pruned after each.
fresh_seeds: [0, 1, 2, 3, 4]  # For the winner's honest score.
sampler: tpe                  # tpe or random
sampler_seed: 0
startup_trials: 5             # So many trials are drawn at random and never pruned.
prune: true                   # End a trial whose mean so far is worse than the median of the completed ones'.
