defaults:
  - _self_
  - sweeper
  # An agent's file may suggest a network. An env's file may override the suggestion, as for image observations.
  - optional suggested_net: mlp
  - net: ${suggested_net}
  - optional critic_net: same
  - optional net@critic_net: ${critic_net}
  - memory_net: gru
  - optimizer: own
  - env: pendulum
  - vec: sync
  - buffer: uniform
  - agent: ppo
  - logger: wandb
  # The preset for this env and agent, then the changes that the chosen vec makes to that preset.
  - optional tuned: ${env}/${agent}
  - optional tuned_vec: ${vec}/${env}/${agent}
  - experiment: null
  - sweep: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
total_steps: 100_000  # Env steps to train for, summed over all sub-envs. The last rollout is completed.
device: auto          # auto, cpu, cuda or cuda:N. auto uses a GPU only with vec=gpu.
threads: 1            # Torch's CPU threads in the learner. More threads help wide networks.
clip_rewards: false   # Train on the sign of each reward. Logged returns are never clipped.
team_reward: 0.0      # Multi-agent: the weight of the team's mean reward in each agent's reward. Logs ignore it.
compile: auto         # auto, false, true or cudagraphs.
precision: fp32       # Of the learner's large matrix products: fp32, tf32 (on a GPU) or bf16.

num_workers: 0        # Rollout processes, each with vec.num_envs envs. 0: the learner collects rollouts itself.
policy_lag: 0         # 1: workers collect the next rollout while the learner trains on the last one.
worker_timeout: 600   # Seconds without a step before a worker or the evaluator counts as hung.
rank_timeout: 600     # Under torchrun: seconds that a rank waits for the others.

resume: null          # A run folder to continue.
repeat: null          # A run folder to train again from scratch, with its saved config, in a new folder.
fork: null            # A run folder whose last checkpoint this run goes on from, with other keys or another seed.
init_from: null       # A run folder whose networks and normalisers this run starts from.
check_env: false      # Before training, play random actions to look for faults in the env.
save_diff: false      # Save the uncommitted git diff in provenance.json. The diff may contain secrets.
label: null           # The variant's name in reports and on W&B. null: the agent, and the keys that differ.
preset: null          # The name of the preset in use. The preset's file sets this key.

schedules: {}         # +schedules.KEY=[V0,V1,...]: agent.KEY goes through these values, evenly over total_steps.

dataset: null         # A Minari dataset to learn from: its folder, or its id on this machine.
dataset_share: null   # Online: the share of each batch that comes from the dataset. null: offline, with no envs.
dataset_strict: true  # Refuse a dataset from another env or other wrappers, or with actions past their bounds.

callbacks: {}         # Add one with +callbacks.NAME._target_=CLASS (an rl.Callback) and +callbacks.NAME.KEY=VALUE.
wrappers: {}          # Gymnasium wrappers, added in the same way. The first one is innermost.
train_wrappers: {}    # Further wrappers, applied outside `wrappers`, that evaluation does not use.
critic_net: {}        # critic_net.KEY=VALUE sets a key of the critic's network alone.
memory_net: {}        # What agent.memory builds. Choose with memory_net=NAME. Empty: a GRU.
optimizer: {}         # Choose with optimizer=NAME. Empty: the agent's default optimiser.

log:
  every: 2_000        # Env steps between rows of metrics.
  info: []            # Keys of each episode's last info to average. Success rates are logged without this.
  info_sum: []        # Keys of the infos to sum over each episode, logged as train/KEY_sum and eval/KEY_sum.
score:                # What picks the best policy, and by default what a search and a report rank by.
  metric: eval/return # Any metric of an evaluation, such as eval/success_rate or eval/cost_sum.
  lower_is_better: false
eval:
  every: 20_000       # Env steps between evaluations. 0: evaluate only at the end.
  episodes: 20        # Episodes in each evaluation. 0: no evaluation, and no envs for it.
  num_envs: null      # Envs that evaluate side by side. null: vec.num_envs, but at most eval.episodes.
  max_steps: null     # Cut episodes off at this length. null: at 10,000 steps if the env has no time limit.
  process: null       # Evaluate in a separate process. null: with workers, or for a TorchSimulator.
  stochastic: false   # Sample actions as in training, exploration included. false: act greedily.
  video: false        # Record each evaluation's first episode.
  envs: {}            # Further envs to evaluate in. +eval.envs.NAME.KEY=VALUE changes a key of env for NAME.
checkpoint:
  every: 50_000       # Env steps between checkpoints. 0: save only at the start and the end.
  keep: 3             # How many of the latest checkpoints to keep.
  buffer: true        # Save the replay buffer. Without the buffer, a resume is not exact.

hydra:
  output_subdir: null  # Hydra would write there before Manyfold has checked that the folder is free.
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S-%f}_${hydra:runtime.choices.env}_${hydra:runtime.choices.agent}
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S-%f}_sweep
