"""Processes, pipes, shared memory, signals, ranks and files."""
