"""Makes Gymnasium envs by id, and checks that a factory has returned an env."""

import contextlib
import dataclasses
import importlib
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
from gymnasium.envs import registration

from rl.core import checks
from rl.core.errors import ConfigError, SubEnvContractError, missing_extra, suggestion, unsuited_kwargs
from rl.envs.checks.api import watch_first_calls
from rl.envs.teams import as_gymnasium
from rl.envs.wrappers import WithActionMask, with_copies

_EXTRAS = {"gymnasium.envs.box2d": "box2d", "gymnasium.envs.mujoco": "mujoco"}
_NAMESPACES = {"dm_control": "shimmy", "ALE": "ale_py"}  # The modules that register their ids.


def make_gym(
    id: str, kwargs: Mapping[str, Any] | None = None, frame_stack: int = 1, action_mask: bool = False
) -> gymnasium.Env[Any, Any]:
    """`gymnasium.make(id, **kwargs)`, with errors that name the fix.

    `OrderEnforcing` and `PassiveEnvChecker` are left out. The vector env makes their checks at every step,
    and the two wrappers cost a tenth of CartPole's time.
    """
    spec = dataclasses.replace(find_spec(id), order_enforce=False, disable_env_checker=True)
    try:
        with unsuited_kwargs(id), needs_older_mujoco():
            env = gymnasium.make(spec, **(kwargs or {}))
    except TypeError as error:
        if "gymnasium.Env" not in str(error):
            raise
        raise ConfigError(
            f"{id} is no gymnasium.Env, as envs of the old gym API are not. Subclass that, with a reset that "
            "takes seed and options and returns (observation, info), and a step that returns five values."
        ) from None
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        extra = _EXTRAS.get(".".join(str(spec.entry_point).split(".")[:3]))
        if extra is None:
            raise ConfigError(f"{id} needs a package that is not installed: {error}") from error
        raise missing_extra(id, extra) from error
    if checks.whole("frame_stack", frame_stack) > 1:
        env = with_copies(gymnasium.wrappers.FrameStackObservation(env, int(frame_stack)))
    return WithActionMask(env) if checks.flag("action_mask", action_mask) else env


def find_spec(id: str) -> registration.EnvSpec:
    """The registry's entry for an id, which may be written `module:ID` or lack its version."""
    module, _, name = str(id).rpartition(":")
    module = module or _NAMESPACES.get(name.partition("/")[0], "")
    try:
        if module:
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"env.id is {id}, but there is no module {error.name}. Install it, or add it to PYTHONPATH."
        ) from error
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    versions = [s for s in gymnasium.registry.values() if s.id.rpartition("-v")[0] == name]
    if versions:
        return max(versions, key=lambda spec: spec.version or 0)
    raise ConfigError(
        f"env.id {name} is not registered. {suggestion(name, gymnasium.registry, most=0)} "
        "For an id that a package registers when imported, write module:ID."
    )


def checked_env(env: object, index: int) -> gymnasium.Env[Any, Any]:
    """Returns sub-env `index` as a Gymnasium env, or raises if its factory made something else."""
    env = as_gymnasium(env)
    if isinstance(env, gymnasium.Env):
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), gymnasium.Space):
                raise SubEnvContractError(index, f"needs a gymnasium.Space as its {name}.")
        watch_first_calls(env)
        return env
    if any(kind.__module__.split(".")[0] == "gym" for kind in type(env).__mro__):
        fix = "It is an env of the old gym package: port it to Gymnasium, or wrap it with shimmy."
    else:
        fix = "Make the factory return one new gymnasium.Env or pettingzoo.ParallelEnv."
    kind = type(env).__name__
    raise SubEnvContractError(index, f"is no Gymnasium env: its factory returned {kind}. {fix}")


@contextlib.contextmanager
def needs_older_mujoco() -> Iterator[None]:
    """Explains the bare assertion that a Gymnasium-Robotics constructor raises under a newer MuJoCo."""
    try:
        yield
    except AssertionError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        in_robotics = frame.f_globals.get("__name__", "").startswith("gymnasium_robotics.")
        if error.args or not in_robotics or "joint_type" not in frame.f_locals:
            raise
        robotics, mujoco = (sys.modules[name].__version__ for name in ("gymnasium_robotics", "mujoco"))
        raise ConfigError(
            f"Gymnasium-Robotics {robotics} cannot read this robot's joints under MuJoCo {mujoco}: from 3.12 "
            "on, MuJoCo's joint types do not compare equal to NumPy's integers. MuJoCo 3.11 works: "
            "pip install mujoco==3.11.0, in an environment of its own, since vec=mujoco needs 4.2."
        ) from None
