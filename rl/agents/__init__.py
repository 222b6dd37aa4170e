"""The algorithms. None inherits from another; a variant is a YAML file."""
