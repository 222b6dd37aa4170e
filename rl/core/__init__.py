"""What the author of an agent reads: specs, rows, the Agent, Policy and Buffer contracts, and errors."""
