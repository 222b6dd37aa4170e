"""Settings that a new run refuses, because they would silently do nothing or learn wrongly.

These checks are separate from building the agent, so that stored runs still resume and saved policies open.
"""

import dis
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rl.agents.off_policy import ActorCritic
from rl.agents.recurrent import RecurrentActorCritic
from rl.config import files
from rl.config.agents import constructor_keys
from rl.config.keys import key_of
from rl.config.nodes import Config, inherited_parameters, located
from rl.core.agent import Agent
from rl.core.bounds import brightest
from rl.core.errors import ConfigError
from rl.core.spec import EnvSpec
from rl.nets.factory import LAYERS, refuse_mixed_rows
from rl.nets.memory import Memory
from rl.nets.mlp import MLP
from rl.system.authorship import is_shipped

_PACKAGE = Path(__file__).parents[1]
# A wheel has the config files inside the package, and a checkout beside it.
_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def refuse_mistakes(agent: Agent, config: Config, spec: EnvSpec, overrides: Sequence[str]) -> None:
    """Refuses only keys that the user set. A preset's key may be idle, as when a command turns memory off."""
    refuse_mixed_rows(agent)
    bases = (
        base for base in getattr(_target(config, "agent"), "__mro__", ()) if not is_shipped(base.__module__)
    )
    constructors = (inspect.unwrap(vars(base)["__init__"]) for base in bases if "__init__" in vars(base))
    codes = (getattr(constructor, "__code__", None) for constructor in constructors)
    named = {name for code in codes if code for name in code.co_names}
    for name in sorted(named.intersection(agent.overwritten_keys())):
        raise ConfigError(
            f"The agent's constructor sets self.{name} after agent.{name} has been used, which changes "
            "nothing. Pass it up to super().__init__, or give your attribute another name."
        )
    _refuse_actors_features_in_critics(agent)
    typed = {key_of(override) for override in overrides if not override.startswith("~")}
    if typed & {"net", "net._target_"} and "net" not in inherited_parameters(_target(config, "agent")):
        raise ConfigError("net has no effect, as the agent takes no net. Leave it out.")
    _refuse_unused_memory_net(agent, config)
    for key, why in _idle(agent, config, spec):
        section, _, name = key.partition(".")
        if name not in config[section]:
            continue
        value = config[section][name]
        if isinstance(value, bool):
            meant = key in typed
        else:
            usual = constructor_keys(_target(config, section))[0].get(name, inspect.Parameter.empty)
            from_own_file = not config["preset"] and usual is not inspect.Parameter.empty
            meant = value != usual and (key in typed or (from_own_file and not _is_shipped_value(key, value)))
        if meant:
            raise ConfigError(f"{key}={value} has no effect {why}. Leave it out.")
    _refuse_swallowed_layers(config)


def _refuse_unused_memory_net(agent: Agent, config: Config) -> None:
    if not config["memory_net"]:
        return
    kind = target if isinstance(target := _target(config, "memory_net"), type) else Memory
    if any(isinstance(module, kind) for module in agent.modules()):
        return
    if not config["agent"].get("memory"):
        raise ConfigError("memory_net has no effect with agent.memory=0. Set a size, as in agent.memory=64.")
    raise ConfigError(
        f"memory_net has no effect, as {type(agent).__name__} builds no {kind.__name__}. Pass its memory_net "
        "on to the part that makes its memory."
    )


def _refuse_actors_features_in_critics(agent: Agent) -> None:
    """A subclass may feed the critics the actor's entries, which can even fit in size."""
    if not isinstance(agent, ActorCritic) or agent.critic_preprocessor is None:
        return
    if agent.needs.window and not isinstance(
        agent, RecurrentActorCritic
    ):  # MADDPG's losses hand whole observations to the critics.
        return
    for base in type(agent).__mro__:
        for method in ("critic_loss", "actor_loss", "build_critics", "next_actions"):
            names = set(getattr(getattr(vars(base).get(method), "__code__", None), "co_names", ()))
            feeds = not method.endswith("_loss") or names & {"critics", "target_critics", "actor_values"}
            knows = names & {"encoder_for_critics", "features_for_critics", "critic_preprocessor"}
            if feeds and "encoder" in names and not knows:
                raise ConfigError(
                    f"{base.__name__}.{method} uses policy.encoder for the critics, which see other entries "
                    "or another memory than the actor. Use self.encoder_for_critics for their inputs."
                )


def _is_shipped_value(key: str, value: Any) -> bool:
    """Whether a file in conf/ gives the key this value, as buffer/lap.yaml does with `buffer.beta=0`."""
    section, _, name = key.partition(".")
    for path in (_CONF / section).glob("*.yaml"):
        plain: Any = OmegaConf.to_container(files.load(path)[0])
        if (plain.get(section) or plain).get(name, inspect.Parameter.empty) == value:
            return True
    return False


def _target(config: Config, section: str) -> Any:
    target = located(config[section].get("_target_", config["net"]["_target_"]), section)
    return getattr(target, "func", target)


def _idle(agent: Agent, config: Config, spec: EnvSpec) -> Iterator[tuple[str, str]]:
    """Each key that does nothing at its present value, with the reason."""
    for name, why in (agent.idle_keys() | _idle_on_this_env(config["agent"], spec)).items():
        yield f"agent.{name}", why
    if config.get("optimizer", {}).get("_target_"):
        yield "agent.optimizer", "beside the optimizer group, which replaces it"
    if agent.needs.on_policy:
        for name in ("capacity", "storage"):
            yield f"buffer.{name}", "for an on-policy agent, which keeps one rollout"
    if config["dataset"] is not None and config["dataset_share"] is None:
        for key in ("agent.replay_ratio", "agent.learning_starts", "buffer.capacity"):
            yield key, "in a run that learns from its dataset alone"
    if config["agent"].get("assessed_episodes") == 0:
        yield "agent.assess_from", "with agent.assessed_episodes=0"
    if config["buffer"].get("alpha") == 0:
        for name in ("beta", "final_beta", "epsilon"):
            yield f"buffer.{name}", "with buffer.alpha=0"
    for section in ("agent", "buffer", "net", "critic_net", "memory_net"):
        if config[section]:
            target = _target(config, section)
            for name in _swallowed(target, config[section]):
                yield f"{section}.{name}", f"as {_name(target)} never reads its **kwargs"
            if target is MLP and not (config["net"] | config[section]).get("hidden", True):
                yield f"{section}.dropout", "without hidden layers"
    if "net" not in inherited_parameters(_target(config, "agent")):
        yield from ((f"net.{name}", "as the agent takes no net") for name in config["net"] if name[0] != "_")


def _idle_on_this_env(keys: Config, spec: EnvSpec) -> dict[str, str]:
    idle, separate = {}, not keys.get("share_parameters", True)
    fields = [leaf.space for leaf in (spec.observation_fields | spec.state_fields).values()]
    if spec.team is None and separate:
        idle["share_parameters"] = "for one agent"
    if keys.get("agent_id") and (separate or spec.num_agents == 1):
        idle["agent_id"] = "unless a team shares its parameters"
    if keys.get("action_masks") and not spec.mask_field and not spec.team:
        idle["action_masks"] = "as the env shows no action_mask; env.action_mask=true takes one from its info"
    if not keys.get("action_masks", True) and spec.mask_field and spec.team:
        idle["action_masks"] = "for a team, whose masks always count"
    if keys.get("center_images") and not any(map(brightest, fields)):
        idle["center_images"] = "as the env shows no image"
    return idle


def _swallowed(target: Any, keys: Any) -> list[str]:
    """The `keys` that end up in a `**kwargs` which the constructor never reads."""
    left = {key for key in keys if key[0] != "_" and key != "share_parameters"}
    for base in getattr(target, "__mro__", [target]):
        function = vars(base).get("__init__") if isinstance(base, type) else base
        if function is None:
            continue
        if not inspect.isfunction(function := inspect.unwrap(function)):
            break
        left -= inspect.signature(function).parameters.keys()
        rest = inspect.getfullargspec(function).varkw
        if rest is None:
            break
        if not _reads(function, rest):
            return sorted(left)
    return []


def _reads(function: Any, name: str) -> bool:
    values = (instruction.argval for instruction in dis.get_instructions(function))
    return any(v in (name, "locals", "vars") or (isinstance(v, tuple) and name in v) for v in values)


def _refuse_swallowed_layers(config: Config) -> None:
    kind = _target(config, "agent")
    usual, own = constructor_keys(kind)
    keys = usual | config["agent"]
    asked = [name for name, off in LAYERS.items() if name in usual.keys() - own and keys[name] != off]
    net = _target(config, "critic_net")  # This is `net` unless the config chooses a critic_net.
    for name in _swallowed(net, asked):
        raise ConfigError(
            f"agent.{name}={keys[name]} has no effect, as {_name(net)} never reads its **kwargs. Give it "
            f"that parameter, or build such layers into it and set agent.{name}={LAYERS[name]}."
        )


def _name(target: Any) -> str:
    return getattr(target, "__name__", repr(target))
