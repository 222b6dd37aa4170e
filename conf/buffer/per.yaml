_target_: rl.buffers.prioritized.PrioritizedBuffer
capacity: null   # Transitions, summed over all sub-envs. null: a million.
storage: auto    # device, host or auto. auto uses the learner's device if the buffer fits there.
alpha: 0.6       # The priority exponent: 0 samples uniformly, 1 in proportion to the TD error.
beta: 0.4        # The importance weights' exponent at the start of training.
final_beta: 1.0  # The same exponent at total_steps.
epsilon: 1e-6    # Added to each TD error, so that every transition can be sampled.
