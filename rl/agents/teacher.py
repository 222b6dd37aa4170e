"""A saved policy that says what it would do in another agent's rows."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rl.core.agent import Policy
from rl.core.errors import ArgumentError, ConfigError
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec

_SAMPLES = 2**12  # A teacher without memory takes about this many at a time.


class Teacher(nn.Module):
    """Names the run whose policy teaches. The student's run checks that policy, and attaches it at its start.

    So the student's constructor reads no file, and its checkpoints hold only the teacher's hash and carry.
    `which` is as in `rl.load_policy`.
    """

    def __init__(self, spec: EnvSpec, folder: Any, which: str | int = "final") -> None:
        super().__init__()
        if folder is None:
            raise ArgumentError("teacher is missing. Give the folder of a run, as agent.teacher=RUN_DIR.")
        self.folder, self.which, self.shape = str(folder), which, (spec.num_envs, spec.num_agents)
        self._policies: tuple[Policy, ...] = ()  # A submodule would be trained and saved with the student.
        self._fields: tuple[str, ...] = ()
        self._carry: Tensors = {}
        self._hash = ""

    def attach(self, policy: Policy, spec: EnvSpec, weights_hash: str) -> None:
        """`spec` has the entries that the policy reads."""
        self._policies, self._hash = (policy,), weights_hash
        self._fields = (*spec.observation_fields, "first", *["alive"] * bool(spec.team))
        self._carry = {name: kept.clone() for name, kept in policy.initial_carry(self.shape).items()}

    @torch.no_grad()
    def forward(self, rows: Tensors, taken: Tensor) -> Tensor:
        """The teacher's deterministic actions in the env's units, [time - 1, env, agent, ...].

        `taken` has the rows' actions in those units, since a memory may read the last one. Call this once a
        round: the teacher's memory follows the rows' episodes from round to round.
        """
        if not self._policies:
            raise ConfigError("A Teacher acts only in a run, and as an attribute of the agent.")
        (policy,), carry, found = self._policies, self._carry, []
        span = 1 if carry else max(_SAMPLES // math.prod(self.shape), 1)
        steps = {name: rows[name][:-1] for name in self._fields}  # The last row is the next round's first.
        for time in range(0, len(steps["first"]), span):
            step = {name: field[time : time + span].flatten(0, 1) for name, field in steps.items()}
            _, actions, carry = policy.advance(step, carry, None)
            carry = carry and policy.overruled(carry, taken[time])
            found.append(actions)
        for name, kept in carry.items():
            self._carry[name].copy_(kept)
        return torch.cat(found).unflatten(0, (-1, self.shape[0]))

    def get_extra_state(self) -> dict[str, Any]:
        return {"source": [self.folder, self.which], "hash": self._hash, "carry": self._carry}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """A run whose config now names another teacher goes on with that one, from an empty memory."""
        if state["hash"] == self._hash:
            for name, kept in self._carry.items():
                kept.copy_(state["carry"][name])
        elif state["source"] == [self.folder, self.which]:
            raise ConfigError(
                f"The teacher {self.folder} has changed since this run learned from it. Put the earlier one "
                "back, or start a new run with init_from."
            )
