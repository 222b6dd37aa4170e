# A GRU of agent.memory units, which every agent builds by default. It has no keys.
