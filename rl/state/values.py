from typing import Any

from rl.state import trees
from rl.state.module_trees import ModuleReader as Reader
from rl.state.module_trees import attributes

__all__ = ["Reader", "attributes", "digest"]


def digest(value: Any) -> str:
    return trees.digest(Reader()(value))
