"""What makes an env: a module for each suite, batched envs, the team adapter, wrappers, and their checks."""
