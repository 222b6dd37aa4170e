"""What Gymnasium-Robotics cannot do under a newer MuJoCo."""

import contextlib
import sys
import traceback
from collections.abc import Iterator

from rl.core.errors import ConfigError


@contextlib.contextmanager
def needs_older_mujoco() -> Iterator[None]:
    """Around an env's constructor. Names the cause of the package's bare assertion about a joint's type."""
    try:
        yield
    except AssertionError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        theirs = frame.f_globals.get("__name__", "").startswith("gymnasium_robotics.")
        if error.args or not theirs or "joint_type" not in frame.f_locals:
            raise
        robotics, mujoco = (sys.modules[name].__version__ for name in ("gymnasium_robotics", "mujoco"))
        raise ConfigError(
            f"Gymnasium-Robotics {robotics} cannot read this robot's joints under MuJoCo {mujoco}: from 3.12 "
            "on, MuJoCo's joint types do not compare equal to NumPy's integers. MuJoCo 3.11 works: "
            "pip install mujoco==3.11.0, in an environment of its own, since vec=mujoco needs 4.2."
        ) from None
