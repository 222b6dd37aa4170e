"""Datasets: Minari's files, the checks of their episodes, and those episodes as rows."""
