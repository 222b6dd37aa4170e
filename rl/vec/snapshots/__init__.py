"""Saving a sub-env in mid-episode, and restoring it on a resume."""
