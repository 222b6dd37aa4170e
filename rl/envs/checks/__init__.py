"""Checks for the faults in an env or its wrappers that would spoil training without an error."""
