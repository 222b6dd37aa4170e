"""The interfaces that the training loop uses: `Agent`, `Policy` and `Buffer`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Generator, Tensor, nn

from rl.core.changes import Keyed
from rl.core.errors import ConfigError
from rl.core.rows import Tensors

Accelerate = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclasses.dataclass
class Needs:
    """What an agent asks of collection and of its buffer. Checked once, at start-up.

    A key that changes in mid-run is set here in place, so that `compile` sees only a changing number.
    """

    on_policy: bool
    rollout_steps: int  # Steps that each sub-env takes in a round.
    updates_per_step: float  # An estimate, which `compile=auto` uses to decide.
    batch_size: int = 1  # The rest are for replay.
    n_step: int = 1
    gamma: float = 1.0
    window: int = 0  # Unless 0, a batch is `Windows`, each with this many steps to learn from.
    burn_in: int = 0  # Rows before each window, which only update the recurrent state.
    state: bool = False  # Whether the windows hold a team's global state.
    carry_size: int = 0  # The size of one agent's recurrent state, for the buffer's memory estimate.
    unstored: tuple[str, ...] = ()  # Further fields of the rows that the buffer leaves out.

    def _replace(self, **changes: Any) -> "Needs":
        return dataclasses.replace(self, **changes)


class Progress(NamedTuple):
    new_steps: int  # Real env steps in the round just collected.
    before: float  # The share of `total_steps` done before that round.
    after: float  # The share done after it.


class Buffer(Protocol):
    rollout: Tensors  # The newest round's rows.
    steps_added: int
    device: torch.device  # Where it keeps its rows.

    def add(self, rows: Tensors, progress: Progress) -> None:
        """Stores a round, whose row 0 repeats the last round's last row."""

    def sample(self) -> tuple[Any, Tensor]:
        """A batch of `Transitions`, or of `Windows` if `needs.window` is set, and the slots it came from."""

    def update_priorities(self, slots: Tensor, td_errors: Tensor | None) -> None: ...

    def accelerate(self, wrap: Accelerate) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def close_to_others(buffer: Buffer) -> None:
    """Makes `buffer.add` raise, since other rows would join the running episodes. `add_round` works."""
    vars(buffer)["add"] = _refuse_rows


def add_round(buffer: Buffer, rows: Tensors, progress: Progress) -> None:
    type(buffer).add(buffer, rows, progress)


def _refuse_rows(*_: Any, **__: Any) -> None:
    raise ConfigError(
        "buffer.add takes only the run's own rounds: it would join other rows to each sub-env's running "
        "episode. Keep them in a buffer of your own, and mix its batches in, in the agent's learn_from."
    )


class Policy(nn.Module):
    """All that acting needs. Workers, the evaluator and saved policies get this and nothing else."""

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        """The randomness for `act`, with `shape` as its leading axes, on the generator's device."""
        raise NotImplementedError

    def initial_carry(self, shape: tuple[int, ...]) -> Tensors:
        """The memory at an episode's start, with `shape` as its leading axes."""
        return {}

    def act(self, step: Tensors, carry: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        """Actions in the policy's own units, and the next carry. Deterministic without noise."""
        raise NotImplementedError

    def env_actions(self, actions: Tensor) -> Tensor:
        """The same actions in the shape and bounds of the env's action space."""
        raise NotImplementedError

    def annotations(self, rows: Tensors) -> Tensors:
        """Further fields for a round's rows, computed in one batch by the weights that acted."""
        return {}

    def advance(self, step: Tensors, carry: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensor, Tensors]:
        """One whole acting step: actions, env actions and the next carry."""
        if carry:
            carry = self._forgotten(carry, step["first"])
        actions, carry = self.act(step, carry, noise)
        if carry and "alive" in step:
            carry = self._forgotten(carry, ~step["alive"])
        return actions, self.env_actions(actions), carry

    def overruled(self, carry: Tensors, env_actions: Tensor) -> Tensors:
        """The next carry if the env gets these actions, and not the policy's own, as a teacher's does."""
        return carry

    def _forgotten(self, carry: Tensors, where: Tensor) -> Tensors:
        initial = self.initial_carry(tuple(where.shape))
        return {
            name: initial[name].where(where.view(*where.shape, *[1] * (kept.ndim - 2)), kept)
            for name, kept in carry.items()
        }


class Agent(Keyed):
    """A policy, a schedule in Python (`learn`) and the step that `compile` may take (`update`).

    It is built with the run's device as torch's default, and is in training mode only while it learns.
    Checkpoints hold its `state_dict`, its plain attributes, and the global random streams, which the run
    seeds. It or any of its modules may name, in `fresh_on_warm_start`, tensors that `init_from` leaves alone.
    """

    policy: Policy
    needs: Needs
    trains_teams = False  # Whether `learn` respects several agents, and their leaving and joining.
    offline = False  # Whether it is made to learn from a `dataset` alone, with no training envs.
    goes_online = True  # Whether it can learn from its own steps.
    # What the rows take from the envs' infos, as `info.KEY`. Each is a key, or for an array (key, shape).
    info_keys: Sequence[str | tuple[str, tuple[int, ...]]] = ()

    def learn(self, buffer: Buffer, progress: Progress) -> Tensors:
        """Learn from the round that was just added. Returns metrics, each one number."""
        raise NotImplementedError

    def accelerate(self, wrap: Accelerate) -> None:
        if hasattr(self, "update"):
            vars(self)["update"] = wrap(self.update)  # type: ignore[arg-type]
