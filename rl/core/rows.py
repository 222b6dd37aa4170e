"""Experience as rows, and the one place that says which pairs of rows are transitions.

A step is a dict of tensors shaped [env, agent, ...]; rows stack steps to [time, env, agent, ...].

    observation...   one field for each leaf of the observation space
    rewards          earned on the way to this observation
    terminated       the episode ended here
    truncated        the episode was cut off here
    first            an episode starts with this observation
    actions          taken from this observation, in the policy's units (rows only)

A team's steps have two more. Its `first` is the same for all agents, and one that is absent counts as
terminated, so an episode ends where every agent is terminated or truncated.

    alive            this agent acts from this observation
    state...         one field for each leaf of the global state, with an agent axis of size 1

Rows may have further fields, and each reaches the agent's batches:

    info.KEY         from the info that came with this observation, for each of the agent's `info_keys`
    carry.NAME       the policy's recurrent state before this step
    ...              whatever the policy's `annotations` adds

A transition is rows t and t+1. An episode's last observation has a row of its own, whose action
is ignored, so a time-out can bootstrap from it.

A vector env that resets within the step leaves no room for that row. Its next episode's first row has the
last step's reward and flags, and these fields:

    final.observation...   the last observation, after a time-out
    final                  whether this row has such an observation
    final.info.KEY         from the step's info, where `info.KEY` is from the reset's
"""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl.core.errors import ConfigError, TrainingError

Tensors = dict[str, Tensor]

_FIXED = ("observation", "rewards", "terminated", "truncated", "first", "actions", "alive", "state")
FINAL = "final"


class Transitions(NamedTuple):
    """A replay batch, shaped [batch, agent, ...]. A row's further fields stand beside its observation."""

    observations: Tensors
    actions: Tensor
    rewards: Tensor  # Discounted and summed over the window's k steps.
    discounts: Tensor  # gamma^k, or 0 where the window ends in a termination.
    next_observations: Tensors  # k steps later.
    weights: Tensor  # Importance weights; 0 for a padded sample.


class Windows(NamedTuple):
    """A replay batch of rows that follow one another in a sub-env, shaped [time, batch, agent, ...].

    It has `burn_in` rows before the one that was drawn, `window` from there on, and `n_step` more to
    bootstrap from. It goes on into the next episode. Entry t of the actions, rewards, `continues` and
    `valid` describes rows t and t+1.
    """

    observations: Tensors  # With the rows' further fields, and any `state` and `final` ones.
    actions: Tensor
    rewards: Tensor
    continues: Tensor  # The agent is neither terminated nor absent in the next row.
    valid: Tensor
    starts: Tensor  # Memory is emptied before this row.
    stored: Tensor  # [time, batch, 1]. False past the buffer's oldest or newest row, which is then repeated.
    weights: Tensor  # [batch, 1]

    def since(self, time: int) -> "Windows":
        fields = {name: field[time:] for name, field in self.observations.items()}
        return Windows._make((fields, *(part[time:] for part in self[1:-1]), self.weights))


def mapped(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """`Transitions` or `Windows`, with the function applied to each tensor."""
    return batch._make(
        {name: function(leaf) for name, leaf in part.items()} if isinstance(part, dict) else function(part)
        for part in batch
    )


def valid_transitions(rows: Tensors) -> Tensor:
    """[time - 1, env, agent]: false where row t+1 does not follow from row t.

    A simulator that resets within the step sets `first` together with `terminated`. That
    transition counts, as it needs no last observation.
    """
    if "alive" in rows:
        return ~rows["first"][1:] & rows["alive"][:-1]
    return ~rows["first"][1:] | rows["terminated"][1:]


def valid_or_timed_out(rows: Tensors) -> Tensor:
    """The valid transitions, and the time-outs whose next observation is in the `final` fields."""
    return valid_transitions(rows) | rows[FINAL][1:] if FINAL in rows else valid_transitions(rows)


def real_steps(rows: Tensors) -> Tensor:
    """[time - 1, env, agent]: true where an env took a step, rather than only a reset."""
    return ~rows["first"][1:] if "alive" in rows else valid_transitions(rows) | rows["truncated"][1:]


def fresh_starts(rows: Tensors) -> Tensor:
    """[time, env, agent]: where memory starts anew, as an episode begins or an agent joins."""
    if "alive" not in rows:
        return rows["first"]
    return torch.cat([rows["first"][:1], rows["first"][1:] | ~rows["alive"][:-1]])


def extra_fields(rows: Tensors) -> list[str]:
    return [name for name in rows if name.partition("[")[0] not in _FIXED and name.partition(".")[0] != FINAL]


def now_and_next(rows: Tensors, name: str) -> Tensors:
    """A further field for each transition: under its name, and one step later under `next.NAME`."""
    return {name: rows[name][:-1], f"next.{name}": rows.get(f"{FINAL}.{name}", rows[name])[1:]}


def step_infos(rows: Tensors, key: str) -> Tensor:
    """[time, env, agent]: a number from the infos, laid out as `rewards` is, or 0 if no step gave one."""
    values = now_and_next(rows, f"info.{key}")[f"next.info.{key}"]
    return torch.cat([torch.zeros_like(values[:1]), values.where(real_steps(rows) & values.isfinite(), 0.0)])


def final_observations(rows: Tensors) -> Tensors:
    """The `final` fields from row 1 on, under the names of a step's."""
    return {n.removeprefix(f"{FINAL}."): field[1:] for n, field in rows.items() if n.startswith(f"{FINAL}.")}


def without_finals(fields: Tensors) -> Tensors:
    if FINAL not in fields:
        return fields
    return {name: field for name, field in fields.items() if name.partition(".")[0] != FINAL}


def without_infos(fields: Tensors) -> Tensors:
    """Leaves out the only fields in which NaN is no fault."""
    return {name: field for name, field in fields.items() if not name.startswith(("info.", f"{FINAL}.info."))}


def zeroed(field: Tensor, valid: Tensor) -> Tensor:
    """[time, env, agent, ...], with zeros where the transition is not valid."""
    return field.masked_fill(~valid.view(*valid.shape, *[1] * (field.ndim - 3)), 0)


def stacked(steps: Sequence[Tensors]) -> Tensors:
    """A simulator may begin to give last observations at any step. Earlier steps get zeros for those."""
    if steps[0].keys() != steps[-1].keys():
        zeros = {name: torch.zeros_like(field) for name, field in steps[-1].items()}
        steps = [zeros | step for step in steps]
    return {name: torch.stack([step[name] for step in steps]) for name in steps[-1]}


def detached(metrics: dict[str, Any]) -> Tensors:
    return {n: v.detach() if isinstance(v, Tensor) and v.requires_grad else v for n, v in metrics.items()}


def stacked_numbers(name: str, values: Sequence[Any]) -> Tensor:
    """A vector of metrics, each of which may be a Python number or any tensor with one element."""
    if all(isinstance(value, Tensor) and not value.ndim and value.is_floating_point() for value in values):
        return torch.stack(list(values))
    if not all(isinstance(value, (Real, np.bool_)) or _has_one_number(value) for value in values):
        raise ConfigError(f"The metric {name} must be one number. Reduce it, as with .mean().")
    device = next((value.device for value in values if isinstance(value, Tensor)), None)
    return torch.stack([torch.as_tensor(value, device=device).reshape(()).double() for value in values])


def _has_one_number(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return len(value) == 1 and isinstance(value[0], Real)
    return isinstance(value, (Tensor, np.ndarray)) and math.prod(value.shape) == 1


def mean_metrics(updates: Sequence[Tensors]) -> Tensors:
    """Each metric's mean over the updates that have it as a number, without leaving the device."""
    if len(updates) == 1:
        return dict(updates[0])
    names = dict.fromkeys(name for metrics in updates for name in metrics)
    return {n: stacked_numbers(n, [m[n] for m in updates if n in m]).nanmean() for n in names}


def mean_of_stacks(metrics: dict[str, Any]) -> Tensors:
    """Like `mean_metrics`, for metrics that are stacked over the updates, or one number for all."""
    forms = {(each.shape, each.dtype) if type(each) is Tensor else None for each in metrics.values()}
    if len(forms) == 1 and (form := forms.pop()) and len(form[0]) == 1 and form[1].is_floating_point:
        return dict(zip(metrics, torch.stack(list(metrics.values())).nanmean(1).unbind(), strict=True))
    return {
        name: values.nanmean()
        if isinstance(values, Tensor) and values.ndim == 1 and values.is_floating_point()
        else stacked_numbers(name, values.unbind() if isinstance(values, Tensor) else [values]).nanmean()
        for name, values in metrics.items()
    }


def refuse_non_finite(rows: Tensors, first_step: int) -> None:
    """`first_step` is how many times each sub-env had been stepped at row 0."""
    for name, values in rows.items():
        if values.is_floating_point() and not bool(values.isfinite().all()):
            place = (~values.isfinite()).nonzero()[0].tolist()
            field = "reward" if name == "rewards" else name
            raise TrainingError(
                f"Sub-env {place[1]} gave a non-finite {field} ({values[tuple(place)].item()}) at "
                f"vector step {first_step + place[0]}. Fix the env; check_env=true may help."
            )
