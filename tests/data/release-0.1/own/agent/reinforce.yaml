_target_: reinforce.Reinforce
rollout_steps: 256
learning_rate: 1e-2
gamma: 0.99
