"""The commands: from a command line and a config to objects. Hydra stops here."""
