"""Manyfold's version, which the package and each run's provenance report."""

__version__ = "0.2.0"
