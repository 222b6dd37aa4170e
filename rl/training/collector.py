"""Steps envs with a policy, one round at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rl.compile.accelerator import Accelerator, Step, as_block
from rl.core.agent import Policy
from rl.core.envs import INFO, InfoKeys, InfoShapes, Reports, TensorEnvs, info_shapes
from rl.core.errors import ConfigError
from rl.core.outcomes import Outcome, Totals, totals
from rl.core.rows import Tensors, stacked, without_finals
from rl.core.seeding import Role, derived_seed, derived_seeds
from rl.core.spec import EnvSpec
from rl.state.attributes import Changes
from rl.state.random_streams import restore_generator
from rl.system import ranks
from rl.system.shared import Arrays
from rl.training.numpy_rollout import NumpyRollout, OneStep, as_row, tensors


class Round(NamedTuple):
    rows: Tensors  # Row 0 repeats the last round's final row. The final row's actions are still zeros.
    seconds: dict[str, float]  # The round's time, by phase.
    restarts: int  # How many env processes were replaced.
    outcomes: Totals = {}  # noqa: RUF012  Of the episodes that ended.
    check: Callable[[], None] | None = (
        None  # On a GPU, the envs' check, to run only if a value is not finite.
    )
    arrays: Arrays | None = None  # The rows as NumPy arrays, if they were collected so.
    reports: Reports | None = None  # A batched env's, in place of `outcomes`.
    updates: int = 0  # Of an offline run's round, which has these in place of env steps.


class Source(Protocol):
    """Where rounds come from: a `Collector` in this process, or `Workers`."""

    spec: EnvSpec
    policy_changes: Callable[[], Changes]  # The policy's changed attributes, which workers' copies need too.

    def start(
        self,
        policy: Policy,
        rollout_steps: int,
        wrap: Accelerator,
        state: dict[str, Any] | None,
        info_keys: InfoKeys = (),
        outcome_keys: Sequence[str] = (),
    ) -> list[str]:
        """Reset the envs, or restore a saved state. Returns the reasons why that was not exact.

        Each of `info_keys` gives the rows a field `info.KEY`, from the info that came with the observation.
        `outcome_keys` are read from each episode's last info.
        """

    def collect(self) -> Round: ...

    def heartbeat(self) -> int:
        """A number that grows with each step. Any thread may read it."""

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every env, after any round in flight. The results are in the sub-envs' order."""

    def state_dict(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


class Collector:
    def __init__(self, envs: TensorEnvs, device: torch.device, seed: int, worker: int | None = None) -> None:
        """`worker` is the collector's index over all ranks. Without workers, each rank has one collector."""
        worker = ranks.rank() if worker is None else worker
        self.spec = envs.spec
        self.policy_changes: Callable[[], Changes] = dict
        self.beats: Any = [0]  # The count of steps. A worker replaces the list with shared memory.
        self._envs, self._device, self._seed, self._worker = envs, device, seed, worker
        self._indices = range(worker * self.spec.num_envs, (worker + 1) * self.spec.num_envs)
        self._generator = torch.Generator(device).manual_seed(derived_seed(seed, Role.ACTING, worker))
        self._shape = (self.spec.num_envs, self.spec.num_agents)
        self._rounds = self._restarts = 0
        self._new_seed: int | None = None  # A fork's. The next round starts new episodes and streams from it.

    def start(
        self,
        policy: Policy,
        rollout_steps: int,
        wrap: Accelerator,
        state: dict[str, Any] | None,
        info_keys: InfoKeys = (),
        outcome_keys: Sequence[str] = (),
    ) -> list[str]:
        self._envs.outcome_keys = outcome_keys
        self._policy, self._rollout_steps = policy, rollout_steps
        self._advance, self._wrap = wrap(policy.advance), wrap
        self._act = policy.advance
        self._unroll: Any = getattr(self._envs, "unroll", None)
        self._reports: Callable[[], Reports | None] = getattr(self._envs, "reports", lambda: None)
        annotates = getattr(policy.annotations, "__func__", None) is not Policy.annotations
        self._annotate = as_block(wrap, policy.annotations) if annotates else None
        self._envs.accelerate(wrap)
        if shapes := info_shapes(info_keys):
            self._envs.show_infos(shapes)
        lost = self._begin(state, shapes)
        self._numpy = None
        in_numpy = hasattr(self._envs, "step_views") and self._device.type == "cpu" and not wrap.capture
        if in_numpy and isinstance(self._advance, Step):
            self._numpy = NumpyRollout(self._advance, self._envs, self._step, self._carry, self.beats)
        return lost

    def _begin(self, state: dict[str, Any] | None, shapes: InfoShapes) -> list[str]:
        if state is None:
            self._step = self._envs.reset(derived_seeds(self._seed, Role.TRAIN_ENV, self._indices))
            self._carry = self._policy.initial_carry(self._shape)
            return []
        self._step = {n: field.to(self._device) for n, field in with_infos(state["step"], shapes).items()}
        self._carry = {name: field.to(self._device) for name, field in state["carry"].items()}
        self._rounds, self._new_seed = state["rounds"], state["new_seed"]
        restore_generator(self._generator, state["generator"])
        if state["envs"] is None:  # A fork has other envs than its parent.
            self._envs.reset(derived_seeds(self._seed, Role.TRAIN_ENV, self._indices))
            return []
        # These seeds start new episodes in the envs that cannot be restored.
        spare = derived_seed(self._seed, Role.RESTART, self._rounds)
        return self._envs.restore(state["envs"], derived_seeds(spare, Role.TRAIN_ENV, self._indices))

    @torch.no_grad()
    def collect(self) -> Round:
        started, compiling = perf_counter(), self._wrap.seconds
        if self._new_seed is not None:
            self._generator.manual_seed(derived_seed(self._new_seed, Role.ACTING, self._worker))
            self._envs.start_anew(derived_seeds(self._new_seed, Role.TRAIN_ENV, self._indices))
            self._new_seed = None
        noises = self._policy.noise((self._rollout_steps, *self._shape), self._generator)
        outcomes: list[Outcome] = []
        arrays = None
        rows, reports = self._unrolled(noises) if self._unroll else ({}, None)
        if rows:
            in_envs = 0.0
        elif self._numpy is not None:
            arrays, in_envs = self._numpy.collect(noises, outcomes)
            rows = tensors(arrays)
        else:
            rows, in_envs = self._step_by_step(noises, outcomes)
            reports = self._reports()
        check = partial(self._envs.check, rows) if self._wrap.capture else None
        if check is None:
            self._envs.check(rows)
        elif hasattr(self._envs, "watch"):
            self._envs.watch(rows)
        if self._annotate is not None:
            rows = rows | _checked(self._annotate(rows), rows)
        self._rounds += 1
        restarts, self._restarts = self._envs.restarts - self._restarts, self._envs.restarts
        seconds = {
            "env": in_envs,
            "acting": perf_counter() - started - in_envs - (self._wrap.seconds - compiling),
        }
        ended = totals(outcomes) if outcomes else {}
        return Round(rows, seconds, restarts, ended, check, arrays, reports)

    @torch.no_grad()
    def into(self, rows: Arrays, changing: frozenset[str]) -> OneStep | None:
        """A function that collects a round of one step into `rows`, with standard normal noise and no guard.

        None if that would differ from `collect`. `changing` is as in `Step.in_place`.
        """
        if (
            self._numpy is None
            or self._annotate
            or not (step := self._numpy.into(rows, self._generator, changing))
        ):
            return None

        def collect() -> tuple[float, list[Outcome]]:
            collected = step()
            self._rounds += 1
            return collected

        return collect

    def _unrolled(self, noises: Tensor) -> tuple[Tensors, Reports | None]:
        """A batched env's whole rollout as one compiled call. Empty if it cannot be compiled so."""
        if not (unrolled := self._unroll(self._act, self._step, self._carry, noises)):
            return {}, None
        self._step, self._carry, (steps, carries, actions, outcomes) = unrolled
        self.beats[0] += len(noises)
        rows = as_row(steps, actions, carries)
        final = as_row(self._step, torch.zeros_like(actions[0]), self._carry)
        rows = {name: torch.cat([field, final[name].unsqueeze(0)]) for name, field in rows.items()}
        return rows, Reports(outcomes)

    def _step_by_step(self, noises: Tensor, outcomes: list[Outcome]) -> tuple[Tensors, float]:
        """Returns the rows and the seconds spent in the envs. Appends to `outcomes`."""
        steps, carries, actions, in_envs = [self._step], [self._carry], [], 0.0
        for noise in noises.unbind():
            chosen, env_actions, self._carry = self._advance(without_finals(self._step), self._carry, noise)
            acted = perf_counter() - self._wrap.seconds
            self._step = self._envs.step(env_actions)
            in_envs += perf_counter() - self._wrap.seconds - acted
            steps.append(self._step)
            carries.append(self._carry)
            actions.append(chosen)
            outcomes += self._envs.outcomes.values()
            self.beats[0] += 1
        actions.append(torch.zeros_like(chosen))
        return as_row(stacked(steps), torch.stack(actions), stacked(carries)), in_envs

    def heartbeat(self) -> int:
        return int(self.beats[0])

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._envs.call(method, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        if self._numpy is not None:
            self._step, self._carry = tensors(self._numpy.step), tensors(self._numpy.carry)
        return {
            "step": self._step,
            "carry": self._carry,
            "rounds": self._rounds,
            "new_seed": self._new_seed,
            "generator": self._generator.get_state(),
            "envs": self._envs.state_dict(),
        }

    def close(self) -> None:
        self._envs.close()


def _checked(annotations: Tensors, rows: Tensors) -> Tensors:
    for name, field in annotations.items():
        if not isinstance(field, torch.Tensor) or field.shape[:3] != rows["first"].shape:
            found = list(field.shape) if isinstance(field, torch.Tensor) else type(field).__name__
            raise ConfigError(
                f"The policy's annotation {name} must be a tensor whose first axes are [time, env, agent], "
                f"here {list(rows['first'].shape)}, not {found}."
            )
    return annotations


def with_infos(saved: Tensors, shapes: InfoShapes) -> Tensors:
    """Gives saved rows exactly the info fields in `shapes`. A field that was not saved is NaN."""
    fields = {name: field for name, field in saved.items() if not name.startswith(INFO)}
    for key, shape in shapes.items():
        missing = torch.full((*saved["first"].shape, *shape), torch.nan, dtype=torch.float32)
        field = saved.get(INFO + key, missing)
        fields[INFO + key] = field if field.shape == missing.shape else missing
    return fields
