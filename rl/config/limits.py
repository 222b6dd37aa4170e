"""The sizes beyond which a run is refused before it starts. The manual lists them."""

import math
from typing import TYPE_CHECKING, Any

from rl.core.errors import ConfigError
from rl.core.settings import Settings
from rl.system import ranks
from rl.system.resources import usable_memory

if TYPE_CHECKING:  # Gymnasium is slow to import, and --help loads this module.
    from rl.core.spec import EnvSpec

MOST_HOST_ENVS, MOST_THREAD_ENVS, MOST_BATCHED_ENVS = 65_536, 4_096, 1_048_576
MOST_ROWS = 1_000_000_000
MOST_PARAMETERS = 2_000_000_000
MOST_JOBS = 10_000
MOST_DEPTH, MOST_VALUES = 32, 100_000  # Of a config file.
MOST = {
    "num_workers": 1_024,
    "threads": 1_024,
    "vec.num_processes": 1_024,
    "eval.episodes": 100_000,
    "eval.num_envs": MOST_HOST_ENVS,
    "env.frame_stack": 1_024,
    "agent.critics": 1_024,
}
# Lower bounds on the bytes of a worker, an env process, a Gymnasium env, and a rollout's row and step.
_WORKER, _ENV_PROCESS, _HOST_ENV, _ROW, _STEP = 150 << 20, 20 << 20, 8 << 10, 200, 2_000


def refuse_past(key: str, value: int, most: int) -> None:
    if value > most:
        raise ConfigError(f"{key} is {value:,}, and the limit is {most:,}. Lower it.")


def refuse_past_memory(what: str, size: float, free: int | None = None) -> None:
    if size > (free := usable_memory() if free is None else free):
        raise ConfigError(
            f"{what} would take at least {size / 2**30:,.1f} GiB, but only {free / 2**30:.1f} GiB of memory "
            "is free. Lower it."
        )


def refuse_large_sizes(config: dict[str, Any], resuming: bool) -> None:
    """Checks the sizes that the config alone shows. Other checks refuse values of the wrong type."""

    def size(key: str, default: int = 1) -> int:
        section, _, name = key.rpartition(".")
        value: Any = (config[section] if section else config).get(name)
        return int(value) if type(value) in (int, float) and math.isfinite(value) and value >= 1 else default

    for key, most in MOST.items():
        refuse_past(key, size(key), most)
    backend, workers = config["vec"].get("backend"), size("num_workers", 0)
    most = {None: MOST_BATCHED_ENVS, "thread": MOST_THREAD_ENVS}.get(backend and str(backend), MOST_HOST_ENVS)
    refuse_past("vec.num_envs", size("vec.num_envs"), most)
    envs = size("vec.num_envs") * max(workers, 1)
    refuse_past("vec.num_envs x num_workers", envs, most)
    refuse_past_memory(f"num_workers={workers}", workers * _WORKER)
    processes = min(size("vec.num_processes", 0) * max(workers, 1), envs)
    refuse_past_memory(f"vec.num_processes={size('vec.num_processes')}", processes * _ENV_PROCESS)
    refuse_past_memory(f"vec.num_envs={size('vec.num_envs')}", envs * _HOST_ENV * bool(backend))
    on_host = bool(backend) or config["device"] == "cpu"
    _check_round(size("agent.rollout_steps"), envs, _ROW * on_host, None if resuming else size("total_steps"))


def refuse_large_round(
    settings: Settings, spec: "EnvSpec", steps: int, carry: int, on_host: bool, resuming: bool
) -> None:
    """Checks a rollout's memory again, now that the observations' size is known.

    Each observation is held three times: in the env steps, in the rows and in the batch. Each row also
    holds the policy's `carry`, given in bytes, which is large in a transformer.
    """
    leaves = spec.observation_fields.items()
    size = sum(math.prod(leaf.space.shape or ()) * spec.observation_dtypes[n].itemsize for n, leaf in leaves)
    row = spec.num_agents * (3 * size + _ROW) * on_host
    carries = steps * spec.num_envs * carry * on_host
    refuse_past_memory("A round's carries, by agent.memory, memory_net and vec.num_envs,", carries)
    _check_round(steps, spec.num_envs, row, None if resuming else settings.total_steps)


def _check_round(steps: int, envs: int, row_bytes: int, total_steps: int | None) -> None:
    what, rows = f"agent.rollout_steps x vec.num_envs ({steps:,} x {envs:,})", steps * envs
    refuse_past(what, rows, MOST_ROWS)
    refuse_past_memory(f"A round of {what}", rows * row_bytes + steps * _STEP)
    # A small overshoot is allowed, so that total_steps=1 works as a quick test.
    if total_steps is not None and rows * ranks.count() > 2 * total_steps + 100_000:
        # Raising total_steps alone would leave PPO's defaults, which are meant for a few envs.
        untuned = envs > 256 and steps > 256
        preset = " For PPO on this many envs, start from tuned=legged/ppo." if untuned else ""
        raise ConfigError(
            f"One round takes {rows * ranks.count():,} env steps, far over total_steps={total_steps}: "
            f"{what}. Lower one of these, or raise total_steps.{preset}"
        )
