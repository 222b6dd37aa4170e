"""Stops a run whose env pays or shows something that no agent would learn from."""

import numpy as np
from gymnasium import spaces

from rl.core.errors import TrainingError
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec


class RefuseUnread:
    """Call it with each round's rows. Rows on a GPU are left alone, since reading them would wait."""

    def __init__(self, spec: EnvSpec) -> None:
        checks = not spec.is_read_by_dtype  # A run from before these checks goes on as it began.
        self._agents = spec.agents if checks else []
        self._categories = {
            name: (
                space,
                space.start,
                space.start + getattr(space, "nvec", getattr(space, "n", 0)).astype(int),
            )
            for name, (_, space, _) in spec.observation_fields.items()
            if checks and isinstance(space, (spaces.Discrete, spaces.MultiDiscrete))
        }

    def __call__(self, rows: Tensors) -> None:
        if not (self._agents or self._categories) or not rows["first"].is_cpu:
            return
        if self._agents:
            unearned = (rows["rewards"].numpy()[1:] != 0) & ~rows["alive"].numpy()[:-1]
            if unearned.any():
                raise TrainingError(
                    f"The env pays {self._agents[np.argwhere(unearned)[0, 2]]} while that agent is absent, "
                    "so none of its steps could learn from that reward. To keep every agent in its slot "
                    "until the episode ends, add +wrappers.present._target_=rl.envs.present.AlwaysPresent."
                )
        for name, (space, least, past) in self._categories.items():
            values = rows[name].numpy()
            if (outside := (values < least) | (values >= past)).any():
                outside &= values != 0  # Padding, as in a frame stack.
                outside[rows["terminated"].numpy()] = False  # Nothing reads those.
                if outside.any():
                    raise TrainingError(
                        f"The env gave {values[outside][0]} in {name}, outside its space {space}, so the "
                        "agent would not see it. Correct the space's size or start."
                    )
