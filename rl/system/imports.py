"""Running code when a library is imported, without importing the library ourselves."""

import importlib.util
from collections.abc import Callable
from typing import Any


class AroundImport:
    """An entry of `sys.meta_path`. `around` gets the function that loads the module, and must call it."""

    def __init__(self, name: str, around: Callable[[Callable[[], None]], None]) -> None:
        self._name, self._around, self._searching = name, around, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._around(lambda: execute(module))
        return spec
