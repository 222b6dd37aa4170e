"""Steps envs with a policy, one round at a time."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import torch

from rl.accel.compile import Accelerator
from rl.core.agent import Policy
from rl.core.envs import INFO, InfoKeys, InfoShapes, TensorEnvs, info_shapes
from rl.core.errors import ConfigError
from rl.core.outcomes import Outcome, Totals, totals
from rl.core.rows import Tensors, stacked
from rl.core.seeding import Role, derived_seed, derived_seeds
from rl.core.spec import EnvSpec
from rl.system import ranks
from rl.system.attributes import Changes
from rl.system.random_streams import restore_generator


class Round(NamedTuple):
    rows: Tensors  # Row 0 repeats the last round's final row. The final row's action is not chosen yet.
    seconds: dict[str, float]  # Where its time went.
    restarts: int  # Env processes replaced during it.
    outcomes: Totals = {}  # noqa: RUF012  Of the episodes that ended in it.


class Source(Protocol):
    """Where rounds come from: a `Collector` in this process, or `Workers`."""

    spec: EnvSpec
    policy_changes: Callable[[], Changes]  # For copies of the policy: what has changed besides its weights.

    def start(
        self,
        policy: Policy,
        rollout_steps: int,
        wrap: Accelerator,
        state: dict[str, Any] | None,
        info_keys: InfoKeys = (),
        outcome_keys: Sequence[str] = (),
    ) -> list[str]:
        """Reset the envs, or restore a saved state. Returns why that was not exact; nothing if it was.

        Each of `info_keys` gives the rows a field `info.KEY`, from the info that came with the observation.
        `outcome_keys` are read from each episode's last info.
        """

    def collect(self) -> Round: ...

    def heartbeat(self) -> int:
        """A number that grows with each step. Any thread may ask."""

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every env, after any round in flight. The results are in the sub-envs' order."""

    def state_dict(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


class Collector:
    def __init__(self, envs: TensorEnvs, device: torch.device, seed: int, worker: int | None = None) -> None:
        """`worker` counts the collectors of all ranks. Without workers, each rank has one."""
        worker = ranks.rank() if worker is None else worker
        self.spec = envs.spec
        self.policy_changes: Callable[[], Changes] = dict
        self.beats: Any = [0]  # A worker puts shared memory here.
        self._envs, self._device, self._seed = envs, device, seed
        self._indices = range(worker * self.spec.num_envs, (worker + 1) * self.spec.num_envs)
        self._generator = torch.Generator(device).manual_seed(derived_seed(seed, Role.ACTING, worker))
        self._shape = (self.spec.num_envs, self.spec.num_agents)
        self._rounds = self._restarts = 0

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
        self._envs.accelerate(wrap)
        if shapes := info_shapes(info_keys):
            self._envs.show_infos(shapes)
        if state is None:
            self._step = self._envs.reset(derived_seeds(self._seed, Role.TRAIN_ENV, self._indices))
            self._carry = policy.initial_carry(self._shape)
            return []
        self._step = {n: field.to(self._device) for n, field in with_infos(state["step"], shapes).items()}
        self._carry = {name: field.to(self._device) for name, field in state["carry"].items()}
        self._rounds = state["rounds"]
        restore_generator(self._generator, state["generator"])
        spare = derived_seed(self._seed, Role.RESTART, self._rounds)
        return self._envs.restore(state["envs"], derived_seeds(spare, Role.TRAIN_ENV, self._indices))

    @torch.no_grad()
    def collect(self) -> Round:
        started, in_envs, compiling = perf_counter(), 0.0, self._wrap.seconds
        steps, carries, actions = [self._step], [self._carry], []
        outcomes: list[Outcome] = []
        for noise in self._policy.noise((self._rollout_steps, *self._shape), self._generator).unbind():
            chosen, env_actions, self._carry = self._advance(self._step, self._carry, noise)
            acted = perf_counter() - self._wrap.seconds
            self._step = self._envs.step(env_actions)
            in_envs += perf_counter() - self._wrap.seconds - acted
            steps.append(self._step)
            carries.append(self._carry)
            actions.append(chosen)
            outcomes += self._envs.outcomes.values()
            self.beats[0] += 1
        rows = stacked(steps)
        self._envs.check(rows)
        rows["actions"] = torch.stack([*actions, torch.zeros_like(actions[0])])
        rows |= {f"carry.{name}": field for name, field in stacked(carries).items()}
        rows |= _checked(self._policy.annotations(rows), rows)
        self._rounds += 1
        restarts, self._restarts = self._envs.restarts - self._restarts, self._envs.restarts
        acting = perf_counter() - started - in_envs - (self._wrap.seconds - compiling)
        return Round(rows, {"env": in_envs, "acting": acting}, restarts, totals(outcomes) if outcomes else {})

    def heartbeat(self) -> int:
        return int(self.beats[0])

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._envs.call(method, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "carry": self._carry,
            "rounds": self._rounds,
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
    """A saved step or rows, with the info fields that are wanted now. Those that it lacks are NaN."""
    fields = {name: field for name, field in saved.items() if not name.startswith(INFO)}
    for key, shape in shapes.items():
        missing = torch.full((*saved["first"].shape, *shape), torch.nan, dtype=torch.float32)
        field = saved.get(INFO + key, missing)
        fields[INFO + key] = field if field.shape == missing.shape else missing
    return fields
