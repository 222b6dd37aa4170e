"""Finding the values that a warm start must not inherit, because a changed key or another env sets them.

Rainbow's atoms are an example. No class has to declare such values: the agent is built from one seed with the
earlier run's keys and with this command's, and the two are compared.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rl.accel.optimizer import Optimizer
from rl.config.agents import agents_spec, build_agent, constructor_keys, networks
from rl.config.nodes import Config, agent_node, located, recipe
from rl.core.errors import ConfigError
from rl.core.spec import EnvSpec
from rl.nets.memory import Memory
from rl.nets.preprocessor import Preprocessor
from rl.state.module_trees import ModuleReader, attributes
from rl.state.random_streams import global_streams_kept, seed_global_streams
from rl.state.trees import digest

_SECTIONS = ("agent", "net", "critic_net", "memory_net")
_CPU = torch.device("cpu")
_STEPS = 32  # Over which two memories are compared.


def set_by_this_command(config: Config, spec: EnvSpec, blueprint: dict[str, Any]) -> set[str]:
    """The paths of those tensors and attributes. Refuses a key that would spoil or discard the weights."""
    changes, then = dict(_earlier_values(config, blueprint)), EnvSpec.from_json(blueprint["spec"])
    spaces: dict[str, Any] = {"observation_space": then.observation_space, "action_space": then.action_space}
    trials = [({place: value}, spec) for place, value in changes.items()]
    trials += [(changes, spec)] if len(changes) > 1 else []  # Some keys are valid only together.
    trials += [({}, replace(spec, **spaces))] if any(getattr(spec, n) != s for n, s in spaces.items()) else []
    kept: set[str] = set()
    with global_streams_kept():
        ours, again = (_contents(config, spec) if trials else {} for _ in range(2))
        # What differs between two builds of one config, such as an unseeded draw, is no key's doing.
        ours = {name: value for name, value in ours.items() if _same(value, again.get(name))}
        for earlier, earlier_spec in trials:
            before = config | {
                s: config[s] | {k: v for (t, k), v in earlier.items() if t == s} for s in _SECTIONS
            }
            try:
                theirs = _contents(before, earlier_spec)
            except (ConfigError, OSError):  # It does not suit the other keys, or names a file that has moved.
                continue
            differing = {name for name in ours.keys() & theirs.keys() if not _same(ours[name], theirs[name])}
            kept |= differing
            if len(earlier) != 1:
                continue
            ((section, key), value), why = *earlier.items(), ""
            agree = _remember_the_same if section == "memory_net" else _compute_the_same
            if section != "agent" and not agree(config, before, spec):
                why = "with which its weights would compute something else"
            elif any(isinstance(ours[n], nn.Parameter) and len(ours[n].unique()) > 1 for n in differing):
                why = "which only sets how weights start, and these start from that run's"
            if why:
                raise ConfigError(
                    f"init_from={config['init_from']} has {section}.{key}={value}. This command has another "
                    f"value, {why}. Give that run's."
                )
    return kept


def _earlier_values(config: Config, blueprint: dict[str, Any]) -> Iterator[tuple[tuple[str, str], Any]]:
    """The earlier values of the changed keys. Only plain data counts: a checkpoint may not name code."""
    for section in _SECTIONS:
        then, now = (_with_the_net(each, section) for each in (blueprint, config))
        if "_target_" not in now:  # The default memory has no keys.
            continue
        target = located(now["_target_"], section)
        usual = constructor_keys(getattr(target, "func", target))[0]
        for key in sorted((now.keys() | usual.keys()) - {"share_parameters"}):
            before, after = (node.get(key, usual.get(key)) for node in (then, now))
            if section == "agent" and (values := (blueprint.get("schedules") or {}).get(key)):
                before = _other_than(after, values)
            is_set = section != "critic_net" or key in {*config[section], *blueprint[section]}
            if is_set and key[0] != "_" and _is_data(before) and _listed(before) != _listed(after):
                yield (section, key), before


def _other_than(value: Any, schedule: list[float]) -> Any:
    """A value that the schedule went through. Its mean is preferred, as a constructor may refuse its ends."""
    mean = [sum(schedule) / len(schedule)] if float in map(type, schedule) else []
    return next((each for each in (*mean, *schedule) if each != value), value)


def _with_the_net(config: Config, section: str) -> Config:
    """A `critic_net` that names no class has the keys of `net`, under its own."""
    node: Config = config[section]
    return node if section != "critic_net" or "_target_" in node else config["net"] | node


def _listed(value: Any) -> Any:
    return list(map(_listed, value)) if isinstance(value, (list, tuple)) else value


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return "_target_" not in value and _is_data(list(value.values()))
    if isinstance(value, (list, tuple)):
        return all(map(_is_data, value))
    return isinstance(value, (type(None), int, float, str))


def _contents(config: Config, spec: EnvSpec) -> dict[str, Any]:
    """A new agent's tensors, and digests of its modules' attributes, by their paths."""
    agent = build_agent(recipe(agent_node(config), "agent"), config, spec, _CPU, 0)
    found: dict[str, Any] = {}
    known = {id(module): path for path, module in agent.named_modules()}
    for path, module in agent.named_modules():
        if not isinstance(module, Optimizer):
            found |= {
                f"{path}.{name}": digest(ModuleReader(known)(value))
                for name, value in attributes(module).items()
            }
    tensors = (*agent.named_parameters(remove_duplicate=False), *agent.named_buffers(remove_duplicate=False))
    return found | dict(tensors)


def _same(one: Any, other: Any) -> bool:
    """Tensors of different shapes count as the same here, since `warm_start` checks the shapes."""
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape != other.shape or bool(torch.isclose(one, other, 0, 0, equal_nan=True).all())
    return bool(type(one) is type(other) and one == other)


@torch.no_grad()
def _compute_the_same(config: Config, before: Config, spec: EnvSpec) -> bool:
    """Whether the two configs' networks give the same outputs from the same parameters, in eval mode."""
    kind, spec = recipe(agent_node(config), "agent").target, agents_spec(spec, config)
    ours, theirs = (networks(each, getattr(kind, "func", kind), spec) for each in (config, before))
    for name, make in ours.items():
        nets, size = [], Preprocessor(spec, False, critic=name == "critic_net").size
        for factory in (make, make, theirs.get(name, theirs["net"])):
            seed_global_streams(0)
            nets.append(factory(size, 2).eval())
        if _differs(nets, size):
            return False
    return True


@torch.no_grad()
def _remember_the_same(config: Config, before: Config, spec: EnvSpec) -> bool:
    """As `_compute_the_same`, for the two configs' memories."""
    memories = []
    for each in (config, config, before):
        agent = build_agent(recipe(agent_node(each), "agent"), each, spec, _CPU, 0)
        memories += [module for module in agent.modules() if isinstance(module, Memory)][-1:]
    if len({(memory.carry_size, memory.span) for memory in memories}) > 1:
        return False
    return not memories or not _differs([_Unrolled(each).eval() for each in memories], memories[0].size)


class _Unrolled(nn.Module):
    """A memory as a network, which makes a sequence of each input."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self.memory = memory

    def forward(self, inputs: Tensor) -> Tensor:
        sequence = (torch.arange(1.0, _STEPS + 1).view(-1, 1, 1) * inputs).sin()
        carry = torch.zeros(len(inputs), self.memory.carry_size)
        return self.memory.unroll(sequence, carry, torch.zeros(_STEPS, len(inputs), dtype=torch.bool))[0]


def _differs(nets: list[nn.Module], inputs: int) -> bool:
    """Whether the third network computes otherwise than the first. The second has the first's config."""
    first, control, other = nets
    shapes = [{path: parameter.shape for path, parameter in net.named_parameters()} for net in (first, other)]
    if shapes[0] != shapes[1]:
        return True
    # The noise moves parameters off zero. Buffers that two builds draw differently are shared too.
    shared = {
        path: parameter + 0.05 * torch.randn_like(parameter) for path, parameter in first.named_parameters()
    }
    shared |= {
        path: value for path, value in first.named_buffers() if not _same(value, control.get_buffer(path))
    }
    outputs = []
    for net in nets:
        for path, tensor in (*net.named_parameters(), *net.named_buffers()):
            if path in shared and tensor.shape == shared[path].shape:
                tensor.copy_(shared[path])
        seed_global_streams(0)
        outputs.append(net(torch.rand(4, inputs)))
    repeats, agrees = (torch.allclose(outputs[0], output, equal_nan=True) for output in outputs[1:])
    return repeats and not agrees
