"""Manyfold's sweepers and its launcher. Hydra accepts plugins only from this package.

Hydra imports this module at every start, so they import their code only when a sweep runs.
"""

from collections.abc import Sequence
from typing import Any

from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper


class _Sweeper(Sweeper):
    def __init__(self, params: dict[str, Any] | None = None, **options: Any) -> None:
        self._params, self._options = [f"{key}={value}" for key, value in (params or {}).items()], options

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self._setup = hydra_context, task_function, config

    def _opened(self, arguments: list[str]) -> tuple[Any, list[Any]]:
        """The sweep and its parsed overrides. The command line's overrides replace the config's `params`."""
        from hydra.core.override_parser.overrides_parser import OverridesParser

        from rl.config.overrides import AS_TYPED
        from rl.study.sweep import Sweep

        parser = OverridesParser.create(self._setup[0].config_loader)
        arguments = [AS_TYPED.get(argument, argument) for argument in arguments]
        by_key = {one.get_key_element(): one for one in parser.parse_overrides(self._params + arguments)}
        return Sweep(*self._setup), list(by_key.values())


class Grid(_Sweeper):
    """Every combination of the values."""

    def sweep(self, arguments: list[str]) -> None:
        from rl.study.grid import run_grid

        run_grid(*self._opened(arguments), **self._options)


class Search(_Sweeper):
    """The values that Optuna picks."""

    def sweep(self, arguments: list[str]) -> None:
        from rl.study.search import Settings, run_search

        run_search(*self._opened(arguments), Settings(**self._options))


class Batched(Launcher):
    """Jobs train together, in this process."""

    def __init__(self, size: Any = None) -> None:
        self._size = size

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        from rl.study.batched import BatchedLauncher

        self._launcher = BatchedLauncher(hydra_context, task_function, config, self._size)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[Any]:
        return self._launcher.launch(job_overrides)
