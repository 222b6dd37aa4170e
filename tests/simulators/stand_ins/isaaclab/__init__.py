"""A stand-in for Isaac Lab 3.0, which needs remote assets. It keeps that release's names and rules."""
