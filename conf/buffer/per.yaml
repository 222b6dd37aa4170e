_target_: rl.buffers.prioritized.PrioritizedBuffer
capacity: null   # Transitions over all sub-envs. null: a million.
storage: auto    # device, host, or auto: the learner's device if it fits there.
alpha: 0.6       # 0 is uniform, 1 is in proportion to the TD error.
beta: 0.4        # The importance weights' exponent at the start,
final_beta: 1.0  # and at total_steps.
epsilon: 1e-6    # Added to each TD error, so that no transition is left out for good.
