_target_: rl.agents.a2c.A2C
rollout_steps: 16                 # Steps of each sub-env in a round, which gives one update.
optimizer: rmsprop                # rmsprop or adam
learning_rate: 7e-4
learning_rate_schedule: constant  # constant, or down to 0 at total_steps: linear or cosine.
gamma: 0.99
gae_lambda: 1.0
value_coef: 0.5
entropy_coef: 0.0
max_grad_norm: 0.5
log_std_init: 0.0                 # For Box actions, in units where the bounds are -1 and 1.
normalize_advantages: false
normalize_observations: true
normalize_rewards: true           # By the deviation of their discounted running sum.
action_masks: true                # Obey observation["action_mask"], if the env has one.
memory: 0                         # The size of a memory_net after the actor's and the critic's network. 0: none.
memory_head: []                   # With memory: the widths of ReLU layers between it and the outputs.
sequence_length: 16               # With memory: the steps that a gradient flows back through.
actor_keys: null                  # The entries of a Dict observation that the actor sees, as in [a,b],
critic_keys: null                 # and those that the critic sees. null: the simulator's choice, or all.
