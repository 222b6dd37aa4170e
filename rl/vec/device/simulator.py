"""Steps a `TorchSimulator`, which keeps its state and restarts its episodes itself."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from rl.core.agent import Accelerate
from rl.core.envs import InfoShapes
from rl.core.errors import ConfigError, warn_once
from rl.core.layout import MisfitError
from rl.core.rows import FINAL, Tensors
from rl.envs.batched import TorchSimulator
from rl.state.torch_flags import TorchFlags
from rl.vec.device.base import DeviceEnvs, cloned
from rl.vec.snapshots.calls import FIX, Touched, find_method, not_restored
from rl.vec.tensors.checks import MaskedRewards

_GIVE_FINALS = "Return that as 'final_obs' in the step's fifth value, or report that end as terminated."


class SimulatorEnvs(DeviceEnvs):
    """Steps have `final` fields once the simulator has given "final_obs", or if infos are asked for.

    The step into a time-out whose last observation is not given is masked.
    """

    def __init__(
        self,
        simulator: TorchSimulator,
        num_envs: int,
        device: torch.device,
        built_with: int | None = None,
        flags: TorchFlags | None = None,
        stagger: bool = False,
    ) -> None:
        super().__init__(simulator, num_envs, device, built_with)
        staggered = stagger and hasattr(simulator, "stagger")
        self.spec = dataclasses.replace(self.spec, finals=True, staggered=staggered)
        self._flags, self._touched = flags or TorchFlags(), Touched()
        self._masked = MaskedRewards(self._name, _GIVE_FINALS)
        self._gives_finals = False  # Whether any step has had "final_obs".
        self._pending_reset: list[int] | None = None  # Its seeds, after a restore that lacked the episodes.
        self._no_finals: Tensors = {}  # The `final` fields of a step without "final_obs".

    def show_infos(self, shapes: InfoShapes) -> None:
        super().show_infos(shapes)
        self._begin_finals()

    def _begin_finals(self) -> None:
        self._no_finals = {FINAL: self._no.unsqueeze(1)} | {
            f"{FINAL}.{name}": self._no.new_zeros(self._shapes[name], dtype=dtype).unsqueeze(1)
            for name, dtype in self._dtypes.items()
        }

    def reset(self, seeds: list[int]) -> Tensors:
        self._pending_reset = None
        self._start_outcomes()
        with self._streams, self._flags:
            self._start(seeds[0])
            no, observations = self._no, self._env.reset(seeds[0])
            if self.spec.staggered:
                self._env.stagger()
        is_pair = isinstance(observations, tuple) and len(observations) == 2
        if is_pair and not isinstance(self.spec.observation_space, spaces.Tuple):
            raise ConfigError(f"{self._name}.reset must return only the observations, with no info.")
        with torch.no_grad():
            step = cloned(self._checked(self._tensors(observations, no, no, no, ~no)))
        return step | self._no_finals | self._info_fields({}, step["first"])

    def step(self, env_actions: Tensor) -> Tensors:
        self._steps += 1
        if self._pending_reset is not None:
            self._reporter.add_step({})
            return self.reset(self._pending_reset)
        actions = self._actions(env_actions.clone())  # The simulator may keep or edit its actions.
        with self._streams, self._flags:
            result = self._env.step(actions)
        observations, rewards, terminated, truncated, extras = self._five_values(result)
        terminated, truncated = terminated.bool(), truncated.bool()
        step = self._tensors(observations, rewards, terminated, truncated, terminated | truncated)
        step = cloned(self._checked(step))
        outcomes, self._sums = self._outcomes(extras, self._sums, step["first"])
        self._reporter.add_step(outcomes)
        if (log := extras.get("log")) is not None:
            self._reporter.add_log(log, self._device)
        last = extras.get("final_obs")
        self._gives_finals |= last is not None
        finals = self._no_finals if last is None else self._finals(last, truncated & ~terminated)
        return step | finals | self._info_fields(extras, step["first"])

    def _five_values(self, result: Any) -> tuple[Any, Tensor, Tensor, Tensor, Mapping[str, Any]]:
        count = len(result) if isinstance(result, (tuple, list)) else 0
        extras = result[4] if count == 5 else {}
        is_rsl_rls = count == 4 and isinstance(result[3], Mapping)
        if count not in (4, 5) or is_rsl_rls or not isinstance(extras, Mapping):
            raise ConfigError(
                f"{self._name}.step must return observations, rewards, terminated, truncated, and optionally "
                "a dict." + " Split dones into `dones & ~time_outs` and `time_outs`." * is_rsl_rls
            )
        observations, rewards, terminated, truncated = result[:4]
        self._refuse_non_tensors(("rewards", "terminated", "truncated"), result[1:4])
        return observations, rewards, terminated, truncated, extras

    def _finals(self, observations: Any, timed_out: Tensor) -> Tensors:
        """Only a time-out needs its last observation. Whatever the other sub-envs hold is zeroed."""
        if not self._no_finals:
            self._begin_finals()
        try:
            parts = self.spec.layout.split(observations)
        except MisfitError as misfit:
            raise ConfigError(f"{self._name}'s final_obs{misfit}. Nest it like the observations.") from None
        finals, others = {FINAL: timed_out.unsqueeze(1)}, ~timed_out
        for (name, dtype), part in zip(self._dtypes.items(), parts, strict=True):
            if not isinstance(part, Tensor) or part.shape != self._shapes[name]:
                found = tuple(part.shape) if isinstance(part, Tensor) else f"a {type(part).__name__}"
                raise ConfigError(
                    f"{self._name}'s final_obs must have a row for every sub-env, as its {name} has: a "
                    f"tensor of shape {self._shapes[name]}, not {found}."
                )
            hidden = others.view(-1, *[1] * (part.ndim - 1))
            finals[f"{FINAL}.{name}"] = part.to(dtype).masked_fill(hidden, 0).unsqueeze(1)
        return finals

    def _info_fields(self, infos: Mapping[str, Any], first: Tensor) -> Tensors:
        """Infos describe the step that was taken. So a new episode's first observation has none."""
        fields = self._infos.fields(infos, self._info_shapes)
        return {f"{FINAL}.{name}": field for name, field in fields.items()} | self._blanked(fields, first)

    def check(self, rows: Tensors) -> None:
        super().check(rows)
        self.watch(rows)
        self._judge_masked()

    def watch(self, rows: Tensors) -> None:
        """The part of `check` that reads no value. Under CUDA graphs, the next checkpoint judges it."""
        if not self._gives_finals:
            self._masked.watch(rows)

    def _judge_masked(self) -> None:
        if self._masked.judge():
            warn_once(
                f"{self._name} gave no last observation at a time-out, so that step is not learned from. "
                f"{_GIVE_FINALS}"
            )

    def accelerate(self, wrap: Accelerate) -> None:
        """A simulator's step is not compiled."""

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        function = find_method(self._env, method)
        with self._streams, self._flags, self._touched.watching(self._env):
            return [function(*args, **kwargs)]

    def start_anew(self, seeds: list[int]) -> None:
        self._pending_reset = seeds

    def state_dict(self) -> dict[str, Any]:
        self._judge_masked()
        is_stale = self._pending_reset is not None and self._env.exact_resume
        saves = hasattr(self._env, "state_dict") and not is_stale
        with self._streams, self._flags:
            saved = {"state": self._env.state_dict() if saves else None, "finals": bool(self._no_finals)}
            return saved | self._common_state() | {"touched": self._touched.state_dict(self._env)}

    def restore(self, state: dict[str, Any], seeds: list[int]) -> list[str]:
        self._steps = state["steps"]
        self._start_outcomes(state["sums"])
        if state["finals"]:
            self._begin_finals()
        with self._streams, self._flags:
            self._start(state["seed"], state["first_seed"])
            if state["state"] is not None:
                self._env.reset(seeds[0])
                self._env.load_state_dict(state["state"])
            if state["state"] is None or not self._env.exact_resume:
                self._pending_reset = seeds
                why = f"saved no state. {FIX}" if self._env.exact_resume else "cannot save its episodes"
                return [not_restored(f"{self._name} {why}")]
            if state["first_seed"] is None and (self._built_with is not None or self._streams.state_dict()):
                return [not_restored("the checkpoint lacks the global random streams, which they use")]
            self._streams.load_state_dict(state["streams"])
        return self._touched.restore(self._env, state["touched"])

    def close(self) -> None:
        with self._streams, self._flags:
            self._env.close()
