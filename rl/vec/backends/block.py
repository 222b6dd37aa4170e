"""A block: consecutive sub-envs that one thread or process steps in order, writing to common arrays."""

import itertools
import os
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from rl.core.errors import ManyfoldError, SubEnvAttributeError, SubEnvContractError, SubEnvError
from rl.core.layout import Layout, MisfitError
from rl.envs.checks.api import BreachError, one_flag, one_number, wrong_step
from rl.envs.gym import checked_env, needs_older_mujoco
from rl.system.shared import Arrays
from rl.vec.backends.infos import Infos, Table, detached, table

Env = gymnasium.Env[Any, Any]
Factory = Callable[[], Env]
# The values of leaves that have no fixed size: {leaf's index in the layout: one value for each sub-env}.
Ragged = dict[int, list[Any]]
# What a reset or step returns besides the arrays. Usually None, which is cheapest to send.
Extras = Table | tuple[Infos, Ragged] | None

_NUMBERS = {float, int, np.float64, np.float32}


class Description(NamedTuple):
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None
    spec: Any
    identity: tuple[int, int]


class Block:
    """The sub-envs from index `start` on. `cursor[0]` is the running one's index, to name it in a fault."""

    def __init__(
        self, factories: Sequence[Factory], start: int, mode: AutoresetMode, cursor: np.ndarray
    ) -> None:
        self.envs: list[Env] = []
        self._factories = factories
        self._indices = range(start, start + len(factories))
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._cursor = cursor.data
        self._cursor[0] = start
        self._finished = [False] * len(factories)

    def run(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Calls one of the methods below, and turns any exception into a `SubEnvError`."""
        try:
            return getattr(self, method)(*arguments)
        except SubEnvContractError:
            raise
        except BreachError as breach:
            raise SubEnvContractError(self._cursor[0], f"{breach.what}.") from None
        except MisfitError as error:
            cause = f"gave an observation that does not fit its space: observation{error}."
            raise SubEnvContractError(self._cursor[0], cause) from None
        except SystemExit as error:
            raise SubEnvError(self._cursor[0], f"exited with exit code {error.code}.") from error
        except Exception as error:
            if method == "build" and isinstance(error, (ManyfoldError, ImportError, gymnasium.error.Error)):
                fault = SubEnvError(self._cursor[0], f"could not be made. {error}")
                raise fault.of_kind(type(error)) from error
            missing = method == "call" and isinstance(error, AttributeError)
            trace = "".join(traceback.format_exception(error)).rstrip()
            raise (SubEnvAttributeError if missing else SubEnvError)(
                self._cursor[0], f"raised {type(error).__name__} in {method}: {error}\n{trace}"
            ).of_kind(type(error)) from error

    def _each(self, items: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        for index, item in enumerate(items, self._indices.start):
            self._cursor[0] = index
            yield index, item

    def build(self) -> list[Description]:
        descriptions = []
        for index, factory in self._each(self._factories):
            with needs_older_mujoco():
                env = checked_env(factory(), index)
            self.envs.append(env)
            identity = (os.getpid(), id(env.unwrapped))
            spaces = (env.observation_space, env.action_space)
            descriptions.append(Description(*spaces, env.metadata, env.render_mode, env.spec, identity))
        return descriptions

    def attach(self, arrays: Arrays, observations: list[Layout], actions: Layout) -> None:
        """Takes this block's rows of the arrays, and a layout for each sub-env's observations."""
        rows = slice(self._indices.start, self._indices.stop)
        views = {name: array[rows] for name, array in arrays.items()}
        # A memoryview takes a scalar several times faster than an array does.
        self._rewards: Any = views["rewards"].data
        self._terminated, self._truncated = views["terminated"].data, views["truncated"].data
        self._layouts, self._action_layout = observations, actions
        leaves = observations[0].leaves
        self._ragged: Ragged = {
            place: [None] * len(self.envs) for place, leaf in enumerate(leaves) if not leaf.fixed
        }
        self._columns = [views.get(f"observation{p}", self._ragged.get(p)) for p in range(len(leaves))]
        self._actions = [views.get(f"action{place}") for place in range(len(actions.leaves))]
        # The usual case, one array of observations and one of actions, has a fast path.
        self._plain_actions = None if actions.nested else views.get("action0")
        plain = None if observations[0].nested else views.get("observation0")
        self._plain: tuple[Any, Any, Any] = (
            (None, None, None) if plain is None else (plain, plain.shape[1:], plain.dtype)
        )
        self._vectors: list[Any] = (
            [row.data for row in plain] if plain is not None and plain.ndim == 2 else []
        )

    def reset(self, seeds: list[int | None], options: Any, mask: list[bool]) -> Extras:
        infos: Infos = []
        for row, index in enumerate(self._indices):
            if mask[row]:
                self._cursor[0] = index
                observation, info = self.envs[row].reset(seed=seeds[row], options=detached(options))
                self._write(row, observation)
                self._finished[row] = self._terminated[row] = self._truncated[row] = False
                if info:
                    infos.append((index, info.copy()))
        return self._extras(infos)

    def step(self, ragged_actions: Ragged | None = None) -> Extras:
        # The actions are copied, because an env may keep its action and the next step overwrites the arrays.
        if self._plain_actions is not None:
            actions: Any = self._plain_actions.copy()
        else:
            columns = [
                (ragged_actions or {})[place] if column is None else column.copy()
                for place, column in enumerate(self._actions)
            ]
            actions = self._action_layout.unbatched(columns, len(self.envs))
        infos: Infos = []
        cursor, finished = self._cursor, self._finished
        rewards, terminations, truncations = self._rewards, self._terminated, self._truncated
        vectors, (plain, shape, dtype) = self._vectors, self._plain
        if self._same_step:  # In the other modes, a sub-env's reset clears its flags.
            terminations[:] = truncations[:] = np.zeros(len(finished), np.bool_).data
        for row, index, env, action in zip(itertools.count(), self._indices, self.envs, actions):
            cursor[0] = index
            if finished[row]:
                observation, info = env.reset()
                rewards[row] = 0.0
                finished[row] = terminations[row] = truncations[row] = False
            else:
                result = env.step(action)
                try:
                    observation, reward, terminated, truncated, info = result
                except (TypeError, ValueError):
                    raise wrong_step(result) from None
                rewards[row] = reward if type(reward) in _NUMBERS else one_number("reward", reward)
                if terminated is not False or truncated is not False:
                    terminations[row] = terminated = one_flag("terminated", terminated)
                    truncations[row] = truncated = one_flag("truncated", truncated)
                    finished[row] = terminated or truncated
                    if finished[row] and self._same_step:
                        final_observation = self._layouts[row].checked(observation)
                        final = {"final_obs": final_observation, "final_info": detached(info)}
                        observation, info = env.reset()
                        info, finished[row] = final | info, False
            if vectors and type(observation) is np.ndarray:
                try:
                    vectors[row][:] = observation
                except ValueError:  # It has another shape or dtype.
                    self._write(row, observation)
            elif (
                type(observation) is np.ndarray and observation.dtype == dtype and observation.shape == shape
            ):
                plain[row] = observation
            else:
                self._write(row, observation)
            if info:
                infos.append((index, info.copy()))
        return self._extras(infos) if infos or self._ragged else None

    def _extras(self, infos: Infos) -> Extras:
        if len(infos) == len(self.envs) and not self._ragged and (dense := table(infos)):
            return dense
        return detached(infos), self._ragged

    def _write(self, row: int, observation: Any) -> None:
        layout = self._layouts[row]
        parts = layout.split(observation)
        for leaf, column, part in zip(layout.leaves, self._columns, parts, strict=True):
            column[row] = leaf.checked(part)  # type: ignore[index]

    def call(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        results = []
        for _, env in self._each(self.envs):
            member = env.get_wrapper_attr(name)
            results.append(member(*arguments, **keywords) if callable(member) else member)
        return results

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        for _, (env, value) in self._each(zip(self.envs, values, strict=True)):
            env.set_wrapper_attr(name, value)

    def close(self) -> None:
        for index, env in zip(self._indices, self.envs, strict=False):
            try:
                env.close()
            except Exception as error:
                warnings.warn(f"Sub-env {index} raised {error!r} in close.", stacklevel=1)
