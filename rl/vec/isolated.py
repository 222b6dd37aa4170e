"""Running an env with a private copy of the global random streams."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from gymnasium import spaces

from rl.envs.checks.api import watch_first_calls
from rl.envs.teams import TeamEnv, as_gymnasium
from rl.envs.wrapper_stack import is_quiet
from rl.envs.wrappers import FlatActions
from rl.state.env_streams import Streams
from rl.state.stream_lock import StreamLock


class Isolation:
    """Builds an env and runs its code, always with the env's streams in place of the global ones.

    For speed, the earlier global streams are not restored, so callers use `global_streams_kept`. A `quiet`
    env is known never to draw from the global streams, and needs no copy. `lock` is for envs in threads.
    """

    def __init__(self, make: Callable[[], Any], lock: StreamLock | None = None) -> None:
        self.streams, self.lock, self.quiet = Streams(), lock, False
        self.info_shapes: dict[str, tuple[int, ...]] = {}
        self.summed_keys: tuple[str, ...] = ()
        self._make = make
        self.env: Any = self.run(self._built)
        # No seed is known yet. So if the constructor drew, the first seed builds the env again.
        self.needs_seed = self.streams.used()
        self.quiet = not self.needs_seed and isinstance(self.env, gymnasium.Env) and is_quiet(self.env)

    def _built(self) -> Any:
        env = as_gymnasium(self._make())
        if isinstance(env, gymnasium.Env):
            watch_first_calls(env)
            if isinstance(getattr(env, "action_space", None), (spaces.Dict, spaces.Tuple)):
                return FlatActions(env)
        return env

    def build_again(self, seed: int) -> None:
        """Replaces the env with one whose constructor draws from `seed`. Call this through `run`."""
        self.env.close()
        self.streams.seed(seed, building=True)
        self.env, self.needs_seed = self._built(), False
        self.show_infos(self.info_shapes, self.summed_keys)

    def show_infos(self, shapes: dict[str, tuple[int, ...]], summed_keys: tuple[str, ...]) -> None:
        self.info_shapes, self.summed_keys = shapes, summed_keys
        if isinstance(team := self.env.unwrapped, TeamEnv):
            team.info_shapes, team.summed_keys = shapes, summed_keys

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.quiet:
            return function(*arguments)
        if self.lock is not None:
            return self.lock.run(self.streams, partial(function, *arguments))
        self.streams.enter()
        try:
            return function(*arguments)
        finally:
            self.streams.leave()

    def step(self, action: Any) -> Any:
        if self.lock is not None:
            return self.lock.run(self.streams, partial(self.env.step, action), is_step=True)
        self.streams.enter()
        result = self.env.step(action)
        self.streams.leave()
        return result

    @property
    def has_streams(self) -> bool:
        """Whether `run` puts the env's streams in place."""
        return not self.quiet and not (self.lock and self.lock.ended)
