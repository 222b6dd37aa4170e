"""Whether a module is Manyfold's, an installed library's, or the user's."""

import functools
import sys
import sysconfig
from pathlib import Path

# People save files of their own in these packages, so Manyfold's files there are listed by name.
_CONTENTS = {
    "rl": "accel agents buffers compile config core datasets envs evaluate export loggers nets ops record "
    "report runs state study system train training vec",
    "rl.agents": "a2c actor_policy assessment bc bounded_policy cloning critic critic_warmup crossq dagger "
    "discrete_sac distributional dqn droq embedded_policy epochs epsilon_greedy flashsac iql maddpg "
    "off_policy on_policy ppo pqn qmix qrdqn rainbow recurrent resets sac separate td3 td3_bc td7 teacher "
    "tqc update_schedule vdn",
    "rl.buffers": "frames hindsight memory mixed prioritized ring sum_trees uniform",
    "rl.envs": "atari batched bit_flipping checks classic config_wrappers cue dilemmas dmc foraging goals "
    "gridworld gym highway jax lbf minatar minigrid mpe point_maze robots smarts smarts_process spread "
    "team_wrappers teams two_step unbatched vizdoom wrapper_stack wrappers",
    "rl.nets": "actions cnn embeddings factory history layers memory mixing mlp modes normalizers "
    "preprocessor recurrent residual target teams transformer unit_residual",
    "rl.ops": "distributional distributions losses returns schedules teams windows",
}
SHIPPED = {package: frozenset(names.split()) for package, names in _CONTENTS.items()}


def is_shipped(module: str | None) -> bool:
    """Whether Manyfold comes with the module of this name. A file that the user adds to rl/ is the user's."""
    package, *names = str(module).split(".")
    if package != "rl":
        return False
    for name in names:
        if package in SHIPPED and name not in SHIPPED[package]:
            return False
        package += f".{name}"
    return True


@functools.cache
def is_installed(file: str) -> bool:
    """Whether the file belongs to the standard library or to an installed package."""
    path = Path(file)
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_packages or path.is_relative_to(sysconfig.get_path("stdlib"))


def is_users(module: str | None) -> bool:
    """Whether the module of this name is neither Manyfold's nor installed. Scripts and notebooks count."""
    if module is None or module not in sys.modules or module.partition(".")[0] in ("__main__", "rl"):
        return not is_shipped(module)
    variables = getattr(sys.modules[module], "__dict__", {})
    if (file := variables.get("__file__")) is None:
        return variables.get("__spec__") is None  # A built-in module has a spec, and no file.
    return not is_installed(file)
