"""Saving, comparing and restoring Python state, and the global random streams."""
