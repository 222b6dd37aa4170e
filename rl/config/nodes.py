"""Turning config nodes into calls, and checking their keys."""

import contextlib
import dataclasses
import difflib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import hydra
from hydra.errors import InstantiationException
from omegaconf import OmegaConf

from rl.core.errors import ArgumentError, ConfigError, ManyfoldError, suggestion
from rl.core.score import Scoring
from rl.core.settings import Checkpointing, Evaluation, Settings
from rl.system.recipe import Recipe

Config = dict[str, Any]

GROUPS = ("env", "vec", "agent", "buffer", "net", "logger")
# All groups that a command can choose from, including the optional ones.
CHOICES = (*GROUPS, "critic_net", "memory_net", "optimizer", "experiment", "sweep")
# Their keys are a class's arguments, and need no plus.
OPEN_SECTIONS = ("critic_net", "memory_net", "optimizer")
NAMED_SECTIONS = ("callbacks", "wrappers", "train_wrappers")  # Each holds named nodes, in order.
PRESET_GROUPS = ("tuned", "tuned_vec")
SAVED_RUN = ("resume", "repeat", "fork")  # These keys name a run, whose saved config then applies.
_ROLES = {"actor_keys", "critic_keys"}
_MEMORY_KEYS = ("memory", "memory_head", "sequence_length", "burn_in")
_NO_MEMORY = (
    "This agent takes no agent.memory, which is for ppo, a2c, sac, td3, tqc, droq, dqn and most of their "
    "variants. Give it recent observations with env.frame_stack. A subclass must pass the key up."
)
# The constructor arguments that the run supplies, and the config does not.
_SUPPLIED = {"spec", "needs", "device", "seed", "inputs", "outputs", "images", "net", "critic_net"}
_SUPPLIED |= {"goal_rules", "memory_net"}
_HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")


def recipe(node: Any, key: str) -> Recipe:
    """The call that a node with a `_target_` describes. `key` is the node's place in the config."""
    if not isinstance(node, dict) or "_target_" not in node:
        raise ConfigError(f"{key} needs a _target_ that names the class or function to call.")
    target = located(node["_target_"], key)
    arguments = {name: value for name, value in node.items() if name not in _HYDRA_KEYS}
    known = parameters(target)
    for name in arguments:
        if known is not None and name not in known:
            if key.startswith("eval.envs."):
                fix = f"For the env's constructor, write +{key}.kwargs.{name}." if "kwargs" in known else ""
                raise ConfigError(f"{key}.{name} is no key of env. {fix or suggestion(name, known)}")
            settable = dict.fromkeys(sorted({*known} - _SUPPLIED))
            raise ConfigError(unknown_key(f"{key}.{name}", {key: settable}))
    if node.get("_recursive_", True):
        arguments = _nested(arguments, key)
    return Recipe(target, arguments, tuple(_nested(node.get("_args_", []), key)), key)


def parameters(target: Callable[..., Any]) -> list[str] | None:
    """The names of `target`'s parameters, or None if `target` accepts any keyword."""
    try:
        found = inspect.signature(target).parameters
    except ValueError:
        return None
    return None if any(p.kind is p.VAR_KEYWORD for p in found.values()) else list(found)


def unwrapped(target: Any) -> Any:
    """The class or function that a partial calls."""
    return unwrapped(target.func) if isinstance(target, functools.partial) else target


def inherited_parameters(target: Any) -> set[str]:
    """The names of `target`'s parameters, with those that a class passes to its bases in `**kwargs`."""
    names: set[str] = set()
    target = unwrapped(target)
    for base in getattr(target, "__mro__", [target]):
        if (function := vars(base).get("__init__") if isinstance(base, type) else base) is not None:
            names |= set(inspect.signature(function).parameters)
            if parameters(function) is not None:
                break
    return names


def agent_node(config: Config) -> Config:
    """The agent's node, without null roles, and without optional keys that its class does not take."""
    node = {key: value for key, value in config["agent"].items() if key not in _ROLES or value is not None}
    takes = inherited_parameters(located(node.get("_target_"), "agent"))
    for role in sorted(node.keys() & _ROLES - takes):
        raise ConfigError(_no_roles(f"agent.{role}"))
    optional = {
        "share_parameters",
        *(_MEMORY_KEYS if node.get("memory") == 0 and "memory" not in takes else ()),
    }
    return {key: value for key, value in node.items() if key in takes or key not in optional}


def _no_roles(key: str) -> str:
    return (
        f"This agent takes no {key}, which is for agents with an actor and a critic, such as ppo and sac. "
        "Hide entries from others with gymnasium.wrappers.FilterObservation. A subclass of an actor-critic "
        "must pass the key up."
    )


def partials(config: Config) -> Any:
    """The nodes that the learner's process builds, checked and marked as partials for `instantiate`."""

    def node(value: Any, key: str) -> Config:
        target = recipe(value, key).target
        return {**_escaped(value), "_target_": target, "_partial_": True, "_convert_": "all"}

    nodes = {key: node(config[key], key) for key in ("logger", "vec", "buffer")}
    nodes["agent"] = node(agent_node(config), "agent")
    nodes["callbacks"] = {
        name: node(callback, f"callbacks.{name}") for name, callback in config["callbacks"].items()
    }
    return OmegaConf.create(nodes, flags={"allow_objects": True})


def _escaped(value: Any) -> Any:
    """Escapes `${` in resolved values, because `instantiate` resolves its argument twice more."""
    if isinstance(value, list):
        return list(map(_escaped, value))
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    return value.replace("${", r"\\\${") if isinstance(value, str) else value


@contextlib.contextmanager
def keys_of(section: str) -> Iterator[None]:
    """Wraps a constructor call, so that an error about an argument names the full config key."""
    try:
        yield
    except ArgumentError as error:
        raise ConfigError(f"{section}.{error}") from None
    except InstantiationException as error:  # From a nested node.
        raise error.__cause__ or error from None
    except TypeError as error:
        if not re.match(r"\S*__init__\(\) (got an unexpected keyword|missing \d+ required)", str(error)):
            raise
        raise ConfigError(f"The keys of {section} do not suit its class: {error}.") from None


def _nested(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return [_nested(item, key) for item in value]
    if not isinstance(value, dict):
        return value
    if "_target_" not in value:
        return {name: _nested(item, f"{key}.{name}") for name, item in value.items()}
    return functools.partial(recipe(value, key)) if value.get("_partial_") else recipe(value, key)


def add_import_paths(paths: Iterable[str]) -> None:
    """Appends to `sys.path`, so that a user's file cannot hide an installed package."""
    sys.path += [path for path in paths if path not in sys.path]


def located(name: Any, key: str) -> Callable[..., Any]:
    """Imports the class or function that a `_target_` names. `key` is the node's place in the config."""
    if callable(name):  # Given to `rl.fit`.
        return name
    match = re.fullmatch(r"<__main__\.(\w+)>", str(name))
    if match and hasattr(sys.modules["__main__"], match[1]):
        return getattr(sys.modules["__main__"], match[1])  # The same script or notebook, run again.
    if str(name).startswith("<"):
        raise ConfigError(
            f"{key} is {name}, which rl.fit was given and no command can import. Give it again: to "
            'rl.fit("resume=RUN_DIR", ...), or as the net= or agent= of rl.load_policy.'
        )
    try:
        found: functools.partial[Any] = hydra.utils.instantiate({"_target_": name, "_partial_": True})
    except InstantiationException as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        if isinstance(cause, ManyfoldError):
            raise cause from None
        owner, _, member = name.rpartition(".")
        if owner in sys.modules and not hasattr(sys.modules[owner], member) and name in str(cause):
            why = f"{owner} has no {member}. {suggestion(member, dir(sys.modules[owner]), most=0)}"
        elif isinstance(cause, ModuleNotFoundError):
            why = f"{cause}. Install it, or put its file in the working directory or the --config-dir folder."
        else:
            why = f"{type(cause).__name__}: {cause}"
        raise ConfigError(f"{key}._target_ is {name}, which cannot be loaded: {why}") from None
    return found.func


def refuse_unknown_keys(config: Config) -> None:
    """Without this check, a misspelt key in a preset or an experiment file would silently do nothing."""
    sections = (*GROUPS, *OPEN_SECTIONS, *NAMED_SECTIONS)
    known: Config = dict.fromkeys((*sections, "preset", *SAVED_RUN, "init_from", *_names(Settings)))
    del known["log_every"], known["log_info"], known["log_info_sum"], known["first_seed"]
    known |= {
        "log": dict.fromkeys(("every", "info", "info_sum")),
        "score": _names(Scoring),
        "eval": _names(Evaluation),
        "checkpoint": _names(Checkpointing),
    }
    for key, value in config.items():
        if key in (*PRESET_GROUPS, "experiment"):
            raise ConfigError(lacks_package(f"The chosen file in {key}/"))
        if key not in known and not str(key).startswith("_"):
            raise ConfigError(unknown_key(str(key), known | {group: config[group] for group in GROUPS}))
        if key in sections and not isinstance(value, dict):
            raise ConfigError(
                f"{key} is a section, and cannot be {value!r}. Set its keys, or choose its file."
            )
        inner = value.get(key) if key in GROUPS else None  # A wrapper may hold a node of its group's name.
        if isinstance(inner, dict) and (
            "_target_" not in value or (key == "agent" and "_target_" not in inner)
        ):
            raise ConfigError(lacks_package(f"The chosen file in {key}/"))
        if known.get(key) is not None:
            if not isinstance(value, dict):
                raise ConfigError(f"{key} is a section. Set one of its keys: {', '.join(known[key])}.")
            for name in value.keys() - known[key].keys():
                raise ConfigError(unknown_key(f"{key}.{name}", known))


def lacks_package(file: str) -> str:
    return (
        f"{file} does not start with the line `# @package _global_`. "
        "Add it as the first line, so that its keys apply to the whole config."
    )


def _names(section: type) -> Config:
    return dict.fromkeys(field.name for field in dataclasses.fields(section))


def unknown_key(key: str, config: Config) -> str:
    """The error message for an unknown key, with the key that was probably meant."""
    section, _, name = key.rpartition(".")
    if section == "env.kwargs" or key.startswith((*(f"{name}." for name in NAMED_SECTIONS), "eval.envs.")):
        return f"{key} is a new key, so it needs a plus: +{key}=VALUE."
    if section == "buffer" and name in ("alpha", "beta", "final_beta", "epsilon"):
        return f"{key} belongs to prioritized replay. Add buffer=per."
    if section == "agent" and name in _ROLES:
        return _no_roles(key)
    if key == "agent.memory":
        return _NO_MEMORY
    keys = [known for known, _ in walk(config) if not known.rpartition(".")[2].startswith("_")]
    if key in keys:
        return f"{key} is written as one name, with dots in it. Nest it, with a line for each of its parts."
    siblings = [known for known in keys if known.rpartition(".")[0] == section]
    names = [known.rpartition(".")[2] for known in siblings]
    guesses = (
        [k for k, n in zip(siblings, names, strict=True) if "".join(w[:1] for w in n.split("_")) == name]
        or [known for known in keys if known.rpartition(".")[2] == name]
        or [siblings[names.index(near)] for near in difflib.get_close_matches(name, names, n=1)]
    )
    if guesses:
        return f"There is no config key {key}. Did you mean {' or '.join(guesses)}?"
    return f"There is no config key {key}. " + (
        f"Choose from: {', '.join(siblings)}." if siblings else suggestion(key, keys)
    )


def walk(node: Any, prefix: str = "", into: Any = dict) -> Iterator[tuple[str, Any]]:
    """Each value and each section, with its dotted key. `into=(dict, list)` also enters lists."""
    for name, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield f"{prefix}{name}", value
        if isinstance(value, into):
            yield from walk(value, f"{prefix}{name}.", into)


def leaves(node: Config) -> dict[str, Any]:
    """Each value that is not a section, by its dotted key."""
    return {key: value for key, value in walk(node) if not isinstance(value, dict)}
