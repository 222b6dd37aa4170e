"""Vector envs. Importing this package never imports torch.

`make_vec` builds a Gymnasium vector env on one of the `backends`. Training sees envs as `tensors`, through
the module that its `vec` names: `host` (sync, thread and subproc), `device` (gpu), `envpool`, `external` or
`mujoco`.
"""

from rl.core.errors import SubEnvError
from rl.system.mujoco_log import no_log_file
from rl.vec.make import make_vec

__all__ = ["SubEnvError", "make_vec"]

no_log_file()  # Done on import, before any env of a run, a check or a video is made.
