"""A run from its start to its summary: the loop, and what collects, evaluates and counts for it."""
