_target_: rl.agents.ppo.PPO
rollout_steps: 512                # Steps of each sub-env in a round.
epochs: 10
minibatch_size: 64
num_minibatches: null             # In an epoch, whatever the number of envs. It replaces minibatch_size.
learning_rate: 3e-4
learning_rate_schedule: constant  # constant; down to 0 at total_steps: linear or cosine; or adaptive, by the KL.
desired_kl: null                  # The KL that the adaptive rate keeps to. null: 0.01.
clip_range: 0.2
clip_range_schedule: constant
value_clip_range: null            # Clip the value loss too, this far from the rollout's values.
target_kl: null                   # End a round's updates once a minibatch's KL is 1.5 times this.
gamma: 0.99
gae_lambda: 0.95
value_coef: 0.5
entropy_coef: 0.0
max_grad_norm: 0.5
separate_grad_norms: false        # Clip the actor's gradient and the critic's each by its own norm.
critic_warmup: null               # Env steps in which only the critic learns. null: 0, or a tenth of the run
                                  # if init_from brings no critic.
log_std_init: 0.0                 # For Box actions, in units where the bounds are -1 and 1.
normalize_advantages: true
advantage_statistics: minibatch   # Whose mean and deviation normalise them: minibatch or rollout.
normalize_observations: true
normalize_rewards: true           # By the deviation of their discounted running sum.
action_masks: true                # Obey observation["action_mask"], if the env has one.
normalize_values: false           # The critic learns standardised returns.
center_images: false              # Subtract the running mean image. It helps where the background is still.
memory: 0                         # The size of a memory_net after the actor's and the critic's network. 0: none.
memory_head: []                   # With memory: the widths of ReLU layers between it and the outputs.
sequence_length: 16               # With memory: the steps that a gradient flows back through.
actor_keys: null                  # The entries of a Dict observation that the actor sees, as in [a,b],
critic_keys: null                 # and those that the critic sees. null: the simulator's choice, or all.
