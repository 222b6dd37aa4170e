# Needs the sweep extra. A trial's score is the mean over its seeds of the metric's final value.
_target_: hydra_plugins.manyfold.Search
params: null                  # Overrides, as KEY: VALUES. The command line takes precedence.
metric: null                  # Any logged metric, such as train/return. null: score.metric.
direction: null               # maximize or minimize. null: as score says for its metric, and else maximize.
n_trials: 20                  # The study's total. Raise this number to continue a study.
n_jobs: 1                     # Trials at a time, for a parallel launcher.
seeds: [100, 101, 102]        # Each trial runs these seeds in order, and may be pruned after each one.
fresh_seeds: [0, 1, 2, 3, 4]  # The best trial is scored again on these seeds, which played no part in choosing it.
sampler: tpe                  # tpe or random.
sampler_seed: 0
startup_trials: 5             # The first trials, which are sampled at random and never pruned.
prune: true                   # Stop a trial whose mean so far is worse than the median of the completed trials.
