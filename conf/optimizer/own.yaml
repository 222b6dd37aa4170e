# The agent's own: Adam, and for A2C what agent.optimizer says. optimizer.KEY=VALUE changes its keys.
