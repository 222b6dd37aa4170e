"""This process's rank among those that `torchrun` started, read without importing torch."""

import os


def _variable(name: str, default: int) -> int:
    launched = all(needed in os.environ for needed in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ.get(name, default)) if launched else default


def rank() -> int:
    return _variable("RANK", 0)


def count() -> int:
    return _variable("WORLD_SIZE", 1)


def local_rank() -> int:
    return _variable("LOCAL_RANK", 0)


def local_count() -> int:
    return _variable("LOCAL_WORLD_SIZE", 1)
