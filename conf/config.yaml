defaults:
  - _self_
  - sweeper
  # An agent's file may suggest a network. An env's file, which knows of its images, may override that.
  - optional suggested_net: mlp
  - net: ${suggested_net}
  - optional critic_net: same
  - optional net@critic_net: ${critic_net}
  - optimizer: own
  - env: pendulum
  - vec: sync
  - buffer: uniform
  - agent: ppo
  - logger: wandb
  # Presets: one for the env and agent, then one that adapts it to the vectorizer.
  - optional tuned: ${env}/${agent}
  - optional tuned_vec: ${vec}/${env}/${agent}
  - experiment: null
  - sweep: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
total_steps: 100_000  # Real env steps over all sub-envs. The round that reaches it is finished.
device: auto          # auto (a GPU only for vec=gpu), cpu, cuda or cuda:N
threads: 1            # Torch's threads in the learner. More pay off for wide networks.
clip_rewards: false   # Learn from each reward's sign. Logged returns are never clipped.
team_reward: 0.0      # For a team: the share of each agent's reward that is the team's mean. Not in the logs.
compile: auto         # auto, false, true or cudagraphs
precision: fp32       # Of the learner's wide products: fp32, tf32 (on a GPU) or bf16.

num_workers: 0        # Rollout processes, each with its own vec. 0: the learner collects.
policy_lag: 0         # 1: workers collect the next round while the learner learns.
worker_timeout: 600   # Seconds without a step before a worker or the evaluator counts as hung.
rank_timeout: 600     # Under torchrun: seconds that a rank waits for the others.

resume: null          # A run folder to continue.
repeat: null          # A run folder whose config to train again, in a new folder.
init_from: null       # A run folder whose networks and normalisers this run starts from.
check_env: false      # Check the env before training.
save_diff: false      # Keep the uncommitted diff in provenance.json. It may hold secrets.
preset: null          # Set by the preset that loaded.

callbacks: {}         # +callbacks.NAME._target_=a subclass of rl.Callback, with its keys beside it.
wrappers: {}          # +wrappers.NAME._target_=a Gymnasium wrapper, with its keys. The first is innermost.
train_wrappers: {}    # The same, outside those, for training alone.
critic_net: {}
optimizer: {}

log:
  every: 2_000        # Env steps between rows of metrics.
  info: []            # Keys of an episode's last info to average. Success rates need none.
eval:
  every: 20_000       # Env steps; 0 for only at the end.
  episodes: 20
  num_envs: null      # null: as many as vec.num_envs, and at most one for each episode.
  max_steps: null     # Cut episodes off here. null: at 10,000, and only in an env with no time limit.
  process: null       # Evaluate in a process of its own. null: when there are workers.
  stochastic: false   # Act as in training, exploration included.
  video: false        # Record each evaluation's first episode.
  envs: {}            # +eval.envs.NAME.KEY=VALUE: a further env, with these keys merged over env.
checkpoint:
  every: 50_000       # Env steps; 0 for only at the start and the end.
  keep: 3
  buffer: true        # false leaves the replay buffer out, so a resume is not exact.

hydra:
  output_subdir: null  # Hydra would write there before the folder is known to be free.
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S-%f}_${hydra:runtime.choices.env}_${hydra:runtime.choices.agent}
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S-%f}_sweep
