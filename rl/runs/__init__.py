"""A run on disk: its folder, checkpoints, provenance and saved policies."""
