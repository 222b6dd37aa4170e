_target_: rl.agents.dagger.DAgger
teacher: null                   # The folder of the run whose policy teaches.
teacher_policy: final           # final, best, or the env step of a kept checkpoint.
rollout_steps: 64               # Steps of each sub-env in a round.
epochs: 4
num_minibatches: 4              # In an epoch.
learning_rate: 2e-3
learning_rate_schedule: linear  # constant, or down to 0 at total_steps: linear or cosine.
max_grad_norm: 1.0
log_std_init: -1.0              # The student's fixed noise on Box actions, in units where the bounds are -1 and 1.
normalize_observations: true
center_images: false            # Subtract the running mean image. It helps where the background is still.
action_masks: true              # Obey observation["action_mask"], if the env has one.
memory: 0                       # The size of the student's memory. 0: none.
memory_head: []                 # With memory: the widths of ReLU layers between it and the outputs.
sequence_length: 16             # With memory: the steps that a gradient flows back through.
agent_id: true                  # In a team, which shares one student: add each agent's number to its observation.
actor_keys: null                # The entries of a Dict observation that the student sees, as in [a,b].
