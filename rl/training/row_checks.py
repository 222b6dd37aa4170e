"""Checks of each round for rewards and observations that the agent could not learn from."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rl.core.bounds import is_picture
from rl.core.errors import TrainingError
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec

_DARK, _DARK_STEPS = 16, 1000  # No real picture stays at or under 16 for 1,000 observations.


class RowChecks:
    """Call it with each round's rows. Rows on a GPU are skipped, since reading them would force a sync."""

    def __init__(self, spec: EnvSpec) -> None:
        checks = not spec.is_read_by_dtype  # A policy that scales by dtype was trained without these checks.
        self._agents = spec.agents if checks else []
        self._categories = {
            name: (space, space.start, space.start + np.int64(_counts(space)))
            for name, (_, space, _) in spec.observation_fields.items()
            if checks and isinstance(space, (spaces.Discrete, spaces.MultiDiscrete))
        }
        # For each picture that has been dark so far: its highest value, and the count of observations.
        fields = spec.observation_fields.items()
        self._dark = {name: (0, 0) for name, leaf in fields if checks and is_picture(leaf.space)}

    def __call__(self, rows: Tensors) -> None:
        if not (self._agents or self._categories or self._dark) or not rows["first"].is_cpu:
            return
        for name, (most, count) in list(self._dark.items()):
            most, count = max(most, int(rows[name].max())), count + rows["first"][1:].numel()
            self._dark[name] = most, count
            if most > _DARK:
                del self._dark[name]
            elif most and count >= _DARK_STEPS:
                raise TrainingError(
                    f"The env's {name} declares values up to 255, and the highest in {count} "
                    f"observations was {most}. Divided by 255, those are too faint to learn from. Give its "
                    "Box its true upper bound."
                )
        if self._agents:
            unearned = (rows["rewards"].numpy()[1:] != 0) & ~rows["alive"].numpy()[:-1]
            if unearned.any():
                raise TrainingError(
                    f"The env pays {self._agents[np.argwhere(unearned)[0, 2]]} while that agent is absent, "
                    "so none of its steps could learn from that reward. To keep every agent in its slot "
                    "until the episode ends, add "
                    "+wrappers.present._target_=rl.envs.team_wrappers.AlwaysPresent."
                )
        for name, (space, least, past) in self._categories.items():
            values = rows[name].numpy()
            if (outside := (values < least) | (values >= past)).any():
                outside &= values != 0  # Padding, as in a frame stack.
                outside[rows["terminated"].numpy()] = False  # No agent reads a terminal observation.
                if outside.any():
                    raise TrainingError(
                        f"The env gave {values[outside][0]} in {name}, outside its space {space}, so the "
                        "agent would not see it. Correct the space's size or start."
                    )


def _counts(space: Any) -> Any:
    return space.n if isinstance(space, spaces.Discrete) else space.nvec
