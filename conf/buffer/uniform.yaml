_target_: rl.buffers.uniform.UniformBuffer
capacity: null  # Transitions, summed over all sub-envs. null: a million, or one rollout for an on-policy agent.
storage: auto   # device, host or auto. auto uses the learner's device if the buffer fits there.
