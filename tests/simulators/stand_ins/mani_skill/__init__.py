"""A stand-in for ManiSkill 3.0.1, which needs a GPU for more than one env. It keeps that release's rules."""
