"""Gymnasium's vector API over blocks of sub-envs. A backend says only where the blocks run."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import error, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from rl.core.errors import SubEnvContractError, SubEnvError
from rl.core.layout import Layout, MisfitError, difference
from rl.system.shared import Arrays, Shapes
from rl.vec.backends.block import Description, Extras, Factory, Ragged
from rl.vec.backends.faults import as_raised
from rl.vec.backends.infos import Infos, merged, merged_tables, table_rows

Arguments = Sequence[tuple[Any, ...]]  # One tuple for each block.
Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]

_NEW, _READY, _BROKEN, _CLOSED = range(4)


class Batching(NamedTuple):
    """The arguments of `make_vec` that every backend takes."""

    autoreset_mode: AutoresetMode
    join_spaces: bool
    observation_mode: Any


class Mail(NamedTuple):
    """For native code that sends steps to child processes itself. The addresses are `Poller.addresses`."""

    cells: list[tuple[int, int]]
    patience: int
    wait: Callable[[], dict[str, Any]]  # Finishes a step that the caller has sent, and returns the infos.


class OwnStep(NamedTuple):
    """The arrays that each step overwrites, for a caller that copies them itself."""

    observations: Any  # None unless an observation is one array.
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    wait: Callable[[], dict[str, Any]]  # In place of `step_wait`. It returns only the infos.
    copies: Callable[[], tuple[Any, np.ndarray, np.ndarray, np.ndarray]]  # The rest of `step_wait`'s result.
    actions: Any  # None unless an action is one array.
    step: Callable[[], dict[str, Any]]  # A whole step with what `actions` holds. It returns the infos.
    mail: Mail | None = None


class _MaskError(TypeError, ValueError):
    """A bad `reset_mask`. Gymnasium raises `TypeError` for its dtype, and `ValueError` for its shape."""


class BlockVectorEnv(VectorEnv[Any, Any, np.ndarray]):
    """What `make_vec` returns."""

    restarts = 0  # Child processes replaced so far.
    copy = True  # Gymnasium's flag: returned arrays are never written again.
    # Whether a `SubEnvError` is also an instance of the class that the sub-env raised.
    raises_original_types = True
    _survives_faults = False  # Whether a full reset makes the vector env usable after a fault.

    def _start(self, method: str, arguments: Arguments) -> None:
        """Has every block start the named method."""
        raise NotImplementedError

    def _finish(self, timeout: float | None = None) -> list[Any]:
        """The blocks' results, in order."""
        raise NotImplementedError

    def _attach(self, shapes: Shapes) -> Arrays:
        """Allocate the arrays and hand them to the blocks."""
        raise NotImplementedError

    def _shut_down(self, grace: float) -> None:
        raise NotImplementedError

    def _open(self, factories: Sequence[Factory], rows: list[slice], batching: Batching) -> None:
        """Builds the sub-envs, of which block i has `rows[i]`. A backend's constructor calls this last."""
        self._rows, self.env_fns, self.num_envs = rows, factories, len(factories)
        self.autoreset_mode, join_spaces, self.observation_mode = batching
        self._no_arguments: Arguments = [()] * len(rows)
        # `_pending` names the method that has started and has not been waited for.
        self._state, self._pending = _NEW, ""
        try:
            built = self._run("build", self._no_arguments)
            self._describe([description for block in built for description in block], join_spaces)
            self._allocate()
        except BaseException:
            self.close()
            raise

    def _describe(self, envs: list[Description], join_spaces: bool) -> None:
        first = envs[0]
        seen: dict[tuple[int, int], int] = {}
        for index, env in enumerate(envs):
            if (earlier := seen.setdefault(env.identity, index)) != index:
                cause = f"is the same object as sub-env {earlier}. Make a new env in every call."
                raise SubEnvContractError(index, cause)
            for name in () if join_spaces else ("observation_space", "action_space"):
                bounds = self.observation_mode == "same" or name == "action_space"
                if found := difference(getattr(env, name), getattr(first, name), box_bounds=bounds):
                    raise SubEnvContractError(
                        index,
                        f"has another {name} than sub-env 0: {found}. "
                        "Make them equal, or give make_vec observation_mode='different' or join_spaces=True.",
                    )
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode, self.spec = first.render_mode, first.spec
        self.single_observation_space = first.observation_space
        self.single_action_space = first.action_space
        self._joined_actions: list[Layout] | None = None
        if join_spaces:
            self.observation_space = spaces.Tuple([env.observation_space for env in envs])
            self.action_space = spaces.Tuple([env.action_space for env in envs])
            self._layouts = [Layout(env.observation_space, whole=True) for env in envs]
            self._joined_actions = [Layout(env.action_space, whole=True) for env in envs]
        else:
            self.observation_space = batch_space(first.observation_space, self.num_envs)
            self.action_space = batch_space(first.action_space, self.num_envs)
            self._layouts = [Layout(first.observation_space)] * self.num_envs
        if self.observation_mode == "different":
            self.observation_space = batch_differing_spaces([env.observation_space for env in envs])
        elif self.observation_mode != "same":
            self.observation_space, self.single_observation_space = self.observation_mode
            if found := difference(first.observation_space, self.single_observation_space, box_bounds=False):
                raise SubEnvContractError(0, f"has another observation_space than observation_mode: {found}.")
        self._action_layout = Layout(first.action_space, whole=join_spaces)

    def _allocate(self) -> None:
        count = self.num_envs
        shapes: dict[str, Any] = {
            "rewards": ((count,), np.dtype(np.float64)),
            "terminated": ((count,), np.dtype(np.bool_)),
            "truncated": ((count,), np.dtype(np.bool_)),
        }
        for name, layout in (("observation", self._layouts[0]), ("action", self._action_layout)):
            for place, (_, space, fixed) in enumerate(layout.leaves):
                if fixed:
                    shapes[f"{name}{place}"] = ((count, *(space.shape or ())), space.dtype)
        arrays = self._attach(shapes)
        self._rewards = arrays["rewards"]
        self._terminated, self._truncated = arrays["terminated"], arrays["truncated"]
        self._observations: list[Any] = [
            arrays.get(f"observation{place}", [None] * count) for place in range(len(self._layouts[0].leaves))
        ]
        self._actions = [arrays.get(f"action{p}") for p in range(len(self._action_layout.leaves))]
        self._plain_observations = None if self._layouts[0].nested else arrays.get("observation0")
        self._plain_actions = None if self._action_layout.nested else self._actions[0]

    def _run(self, method: str, arguments: Arguments) -> list[Any]:
        self._start(method, arguments)
        return self._results()

    def _results(self, timeout: float | None = None) -> list[Any]:
        try:
            return self._finish(timeout)
        except SubEnvError as fault:
            if self.raises_original_types and (original := as_raised(fault)) is not fault:
                raise original from fault.__cause__
            raise

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """With one seed, sub-env i gets `seed + i`. `options["reset_mask"]` picks the sub-envs to reset."""
        self.reset_async(seed, options)
        return self.reset_wait()

    def reset_async(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        if self._state == _BROKEN and self._survives_faults:
            self._state = _NEW
        self._require("reset", _NEW, _READY)
        seeds, mask = self._seeds(seed), [True] * self.num_envs
        if options is not None and "reset_mask" in options:
            options = dict(options)
            chosen = np.asarray(options.pop("reset_mask"))
            if chosen.shape != (self.num_envs,) or chosen.dtype != np.bool_:
                raise _MaskError(f"reset_mask must be {self.num_envs} booleans, not {chosen!r}.")
            if self._state == _NEW and not chosen.all():
                raise error.ResetNeeded("Reset all sub-envs once before using a reset_mask.")
            mask = chosen.tolist()
        self._start("reset", [(seeds[rows], options, mask[rows]) for rows in self._rows])
        self._pending = "reset"

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        self._require_pending("reset")
        self._state, self._pending = _BROKEN, ""  # It stays broken if anything below raises.
        infos = self._merge_extras(self._results(timeout))
        self._state = _READY
        return self._batch(), infos

    def _seeds(self, seed: Any) -> list[int | None]:
        if seed is None or isinstance(seed, Integral):
            seed = [None if seed is None else int(seed) + i for i in range(self.num_envs)]
        if not isinstance(seed, (Sequence, np.ndarray)) or len(seed) != self.num_envs:
            raise ValueError(f"seed must be an integer or a list of {self.num_envs}, not {seed!r}.")
        if not all(one is None or (isinstance(one, Integral) and int(one) >= 0) for one in seed):
            raise ValueError(f"Seeds must be non-negative integers or None, not {seed!r}.")
        return [None if one is None else int(one) for one in seed]

    def step(self, actions: Any) -> Step:
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        """Start a step. Bad actions are refused before any sub-env moves."""
        if self._state != _READY or self._pending:
            self._require("step", _READY)
        if self.autoreset_mode is AutoresetMode.DISABLED:
            self._refuse_finished()
        plain = self._plain_actions
        if (
            plain is not None
            and type(actions) is np.ndarray
            and actions.dtype == plain.dtype
            and actions.shape == plain.shape
        ):
            plain[...] = actions
            self._start("step", self._no_arguments)
        else:
            self._start("step", self._write_actions(actions))
        self._pending = "step"

    def _refuse_finished(self) -> None:
        finished = np.flatnonzero(self._terminated | self._truncated)
        if len(finished):
            raise error.ResetNeeded(
                f"Sub-envs {finished.tolist()} have finished, and autoreset is disabled. "
                "Call reset(options={'reset_mask': terminated | truncated}) first."
            )

    def _write_actions(self, actions: Any) -> Arguments:
        """Checks the actions and writes them to the arrays. Returns the parts that have no fixed size."""
        ragged: Ragged = {}
        try:
            if self._joined_actions is not None:
                if not isinstance(actions, (tuple, list)) or len(actions) != self.num_envs:
                    raise MisfitError(f" must be a tuple of {self.num_envs} actions")
                pairs = zip(self._joined_actions, actions, strict=True)
                ragged[0] = [layout.leaves[0].checked(action) for layout, action in pairs]
            else:
                for place, part in enumerate(self._action_layout.split(actions)):
                    checked = self._action_layout.leaves[place].checked(part, self.num_envs)
                    if (array := self._actions[place]) is None:
                        ragged[place] = checked
                    else:
                        array[...] = checked
        except MisfitError as misfit:
            raise ValueError(f"For {self.num_envs} sub-envs, actions{misfit}.") from None
        if not ragged:
            return self._no_arguments
        return [({place: values[rows] for place, values in ragged.items()},) for rows in self._rows]

    def step_wait(self, timeout: float | None = None) -> Step:
        """Finishes the step. `timeout` replaces the vector env's timeout for this call."""
        infos = self._wait_in_place(timeout)
        return *self._copies(), infos

    def _wait_in_place(self, timeout: float | None = None) -> dict[str, Any]:
        """Returns the infos, and leaves the rest of the step in the vector env's own arrays."""
        if self._pending != "step":
            self._require_pending("step")
        self._state, self._pending = _BROKEN, ""  # It stays broken if anything below raises.
        results = self._results(timeout)
        infos = self._merge_extras(results) if any(results) else {}
        self._state = _READY
        return infos

    def _copies(self) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
        return self._batch(), self._rewards.copy(), self._terminated.copy(), self._truncated.copy()

    def own_step(self) -> OwnStep:
        arrays = self._plain_observations, self._rewards, self._terminated, self._truncated
        return OwnStep(*arrays, self._wait_in_place, self._copies, self._plain_actions, self._step_in_place)

    def _step_in_place(self) -> dict[str, Any]:
        self._start("step", self._no_arguments)
        self._pending = "step"
        return self._wait_in_place()

    def _merge_extras(self, results: list[Extras]) -> dict[str, Any]:
        if dense := merged_tables(results, self.num_envs):
            return dense
        infos: Infos = []
        for rows, result in zip(self._rows, results, strict=True):
            if result is not None and len(result) == 3:
                infos += table_rows(result, rows.start)
            elif result is not None:
                infos += result[0]
                for place, values in result[1].items():
                    self._observations[place][rows] = values
        return merged(infos, self.num_envs)

    def _batch(self) -> Any:
        if self._plain_observations is not None:
            return self._plain_observations.copy()
        return self._layouts[0].join(
            [tuple(copy.deepcopy(c)) if type(c) is list else c.copy() for c in self._observations]
        )

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each sub-env's result of calling the method, or its attribute if that is not callable."""
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        if name in ("reset", "step", "close"):
            raise ValueError(f"Use the vector env's own {name}(), not call({name!r}).")
        self._require("call", _NEW, _READY)
        self._start("call", [(name, args, kwargs)] * len(self._rows))
        self._pending = "call"

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        self._require_pending("call")
        self._pending = ""
        with self._breaks_if_unanswered():
            return tuple(result for block in self._results(timeout) for result in block)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple gives each sub-env its own value; anything else goes to all."""
        if not isinstance(values, (list, tuple)):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"set_attr needs {self.num_envs} values, not {len(values)}.")
        self._require("set_attr", _NEW, _READY)
        with self._breaks_if_unanswered():
            self._run("set_attr", [(name, values[rows]) for rows in self._rows])

    @contextlib.contextmanager
    def _breaks_if_unanswered(self) -> Iterator[None]:
        """After an exception in `call` or `set_attr`, the vector env is usable if every block answered."""
        try:
            yield
        finally:
            if not self._is_idle():
                self._state = _BROKEN

    def _is_idle(self) -> bool:
        """Whether every block has answered its last command."""
        return True

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    def _require_pending(self, method: str) -> None:
        if self._state in (_BROKEN, _CLOSED):
            self._require(f"{method}_wait")
        if self._pending != method:
            raise error.NoAsyncCallError(f"Call {method}_async before {method}_wait.", method)

    def _require(self, what: str, *states: int) -> None:
        if self._pending:
            raise error.AlreadyPendingCallError(f"Call {self._pending}_wait before {what}.", self._pending)
        if self._state in states:
            return
        if self._state == _NEW:
            raise error.ResetNeeded(f"Call reset before {what}.")
        if self._state == _CLOSED:
            raise error.ClosedEnvironmentError(f"Cannot {what}: the vector env is closed.")
        fix = "Reset it first" if self._survives_faults else "Close this vector env and make a new one"
        raise RuntimeError(f"Cannot {what} after a fault. {fix}.")

    def close_extras(self, timeout: float | None = None, terminate: bool = False, **_: Any) -> None:
        """Sub-envs get `timeout` seconds to close: by default 10, and 1 after a fault."""
        if timeout is None:
            timeout = 10.0 if self._state in (_NEW, _READY) and self._is_idle() else 1.0
        self._state, self._pending = _CLOSED, ""
        self._shut_down(0.0 if terminate else timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
