# @package buffer
_target_: rl.buffers.prioritized.PrioritizedBuffer
capacity: null
storage: auto
alpha: 0.4
beta: 0.0
final_beta: 0.0
epsilon: 1e-6
