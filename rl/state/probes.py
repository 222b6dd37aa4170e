"""Checking that a copy of a policy acts as the original does.

A probe is a batch of real observations, with the actions that the original policy took for them.
"""

import collections
import contextlib
import math
from typing import Any

import torch
from torch import nn

from rl.core.agent import Policy
from rl.core.envs import INFO
from rl.core.rows import FINAL, Tensors
from rl.state.random_streams import global_streams_kept, seed_global_streams
from rl.state.rollback import undone

# The policy's inputs (`step`, `carry`), whether it also acted with noise (`noisy`), and its `answers`.
Probe = dict[str, Any]

_MOST_ROWS, _FEWEST_ROWS, _MOST_BYTES = 256, 8, 2**17
_CARRY = "carry."


class Observations:
    """Keeps the rows of some recent rounds, from which a probe can be made."""

    def __init__(self) -> None:
        self._rounds: collections.deque[Tensors] = collections.deque(maxlen=0)
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self._rounds)

    def add(self, rows: Tensors) -> None:
        if not self._rounds:
            self._rounds = collections.deque(maxlen=math.ceil(_MOST_ROWS / rows["first"][1:, :, 0].numel()))
        # Keeping every short round would slow the loop, because new rounds could not reuse cached memory.
        self._count += 1
        if len(self._rounds) != self._rounds.maxlen or not self._count % min(len(self._rounds), 16):
            self._rounds.append(rows)

    def probe(self, policy: Policy, noisy: bool, with_infos: bool) -> Probe | None:
        """None if the policy cannot be probed. `with_infos` says whether the probe stores the infos."""
        newest = self._rounds[-1]
        names = [name for name in newest if name != "actions" and not name.startswith(FINAL)]
        size = sum(newest[name][0, 0].nbytes for name in names)
        count = min(max(_MOST_BYTES // size, _FEWEST_ROWS), _MOST_ROWS)
        fields = {}
        for name in names:
            parts = [rows[name][:-1].flatten(0, 1) for rows in self._rounds]
            every = parts[0] if len(parts) == 1 else torch.cat(parts)
            fields[name] = every[:: math.ceil(len(every) / count)].clone()
        step = {name: field for name, field in fields.items() if not name.startswith(_CARRY)}
        carry = {name.removeprefix(_CARRY): fields[name] for name in fields if name not in step}
        on_cpu = step["first"].is_cpu
        noisy &= on_cpu  # Copies act on the CPU, whose random draws are not a GPU's.
        try:
            answers = _answers(policy, step, carry, noisy)
            if not on_cpu and wrong_rows(answers, _answers(policy, step, carry, noisy, seed=1), 0.0):
                return None
        except Exception:  # The policy may accept only a batch with one row for each sub-env.
            return None
        step = {name: field.cpu() for name, field in step.items() if with_infos or not name.startswith(INFO)}
        carry = {name: field.cpu() for name, field in carry.items()}
        return {"step": step, "carry": carry, "noisy": noisy, "answers": answers}


def misfit(policy: Policy, probe: Probe, same_arithmetic: bool = False) -> str | None:
    """Describes how the policy departs from the probe, or returns None if it agrees.

    Without `same_arithmetic` the tolerance is wider, because another processor may round differently.
    """
    try:
        answers = _answers(policy, probe["step"], probe["carry"], probe["noisy"])
    except Exception as error:
        return f"raises {type(error).__name__} ({' '.join(str(error).split())[:200]})"
    rows = len(probe["step"]["first"])
    tolerance, near_ties = (1e-4, rows // 200) if same_arithmetic else (1e-2, math.ceil(rows / 50) - 1)
    wrong = wrong_rows(probe["answers"], answers, tolerance)
    return f"acts otherwise on {wrong} of {rows} real observations" if wrong > near_ties else None


def outputs(policy: Policy, probe: Probe) -> list[torch.Tensor]:
    """The outputs of the outermost modules that acting calls. These can differ while actions still agree."""
    found: list[torch.Tensor] = []
    calling: list[int] = []

    def leave(module: nn.Module, inputs: Any, output: Any) -> None:
        calling.pop()
        if not calling and torch.is_tensor(output):
            found.append(output.flatten()[None].to("cpu", torch.float32, copy=True))

    device = next(policy.parameters(), torch.zeros(())).device
    step, carry = (
        {name: field.to(device) for name, field in probe[key].items()} for key in ("step", "carry")
    )
    with contextlib.ExitStack() as handles:
        for module in policy.modules():
            if module is not policy and not isinstance(module, torch.jit.ScriptModule):
                handles.enter_context(
                    module.register_forward_pre_hook(lambda *_: calling.append(0), prepend=True)
                )
                handles.enter_context(module.register_forward_hook(leave))
        _answers(policy, step, carry, noisy=False)
    return found


def are_close(one: list[torch.Tensor], other: list[torch.Tensor]) -> bool:
    return len(one) == len(other) and not (one and wrong_rows(one, other, 1e-3))


@torch.no_grad()
@global_streams_kept()
def _answers(policy: Policy, step: Tensors, carry: Tensors, noisy: bool, seed: int = 0) -> list[torch.Tensor]:
    """Actions, env actions and carries, each [row, ...]. Any side effect on the policy is undone."""
    found = []
    with undone(policy):
        seed_global_streams(seed)
        shape, generator = tuple(step["first"].shape), torch.Generator().manual_seed(0)
        for noise in [None, policy.noise(shape, generator)] if noisy else [None]:
            inputs = ({name: field.clone() for name, field in fields.items()} for fields in (step, carry))
            actions, env_actions, kept = policy.advance(next(inputs), next(inputs), noise)
            found += [field.to("cpu", copy=True) for field in (actions, env_actions, *kept.values())]
    return [field.float() if field.dtype == torch.bfloat16 else field for field in found]


def wrong_rows(wanted: list[torch.Tensor], found: list[torch.Tensor], tolerance: float) -> int:
    """The number of rows that differ by more than `tolerance` times their field's largest magnitude."""
    wrong = torch.zeros(len(wanted[0]), dtype=torch.bool)
    if [field.shape for field in wanted] != [field.shape for field in found]:
        return len(wrong)
    for ours, theirs in zip(wanted, found, strict=True):
        if ours.numel():
            slack = float(ours.nan_to_num(0, 0, 0).abs().max()) * tolerance if ours.is_floating_point() else 0
            close = torch.isclose(ours.double(), theirs.double(), 0, slack + 1e-7, equal_nan=True)
            wrong |= ~close.reshape(len(wrong), -1).all(1)
    return int(wrong.sum())
