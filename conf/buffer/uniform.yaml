_target_: rl.buffers.uniform.UniformBuffer
capacity: null  # Transitions over all sub-envs. null: a million; an on-policy agent keeps one rollout.
storage: auto   # device, host, or auto: the learner's device if it fits there.
