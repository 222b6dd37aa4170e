"""Every migration of stored data. Each function brings one kind of file to today's form as it is read.

No other module needs to know what an earlier release wrote. Migrations change what was read, never the
file. Reports read configs without torch, so only the functions that need torch import it.
"""

import zlib
from typing import Any

from rl.config.keys import essentials, key_of
from rl.config.overrides import unescaped
from rl.core.settings import ENDLESS_STEPS
from rl.system.authorship import is_shipped

Stored = dict[str, Any]

# Keys that were added to conf/config.yaml, each with the value at which earlier runs behaved.
_ADDED_SETTINGS: Stored = {
    "clip_rewards": False,
    "team_reward": 0.0,
    "precision": "fp32",
    "rank_timeout": 600,
    "init_from": None,
    "fork": None,
    "save_diff": False,
    "schedules": {},
    "dataset": None,
    "dataset_share": None,
    "dataset_strict": True,
    **{section: {} for section in ("callbacks", "wrappers", "train_wrappers", "critic_net", "optimizer")},
    "memory_net": {},
    "log.info": [],
    "log.info_sum": [],
    "label": None,
    "score": {"metric": "eval/return", "lower_is_better": False},
    "eval.stochastic": False,
    "eval.video": False,
    "eval.envs": {},
}
# The same for keys that were added to some agents' and envs' files. Other classes would refuse these keys,
# so they are filled in only to compare configs.
_ADDED_ARGUMENTS: Stored = {
    "env.action_mask": False,
    "env.frame_stack": 1,
    "env.odometer": False,
    "agent.action_masks": False,
    "agent.normalize_values": False,
    "agent.center_images": False,
    "agent.share_parameters": True,
    "agent.agent_id": True,
    "agent.memory": 0,
    "agent.sequence_length": 16,
    "agent.burn_in": 4,
    "agent.memory_head": [],
    "agent.actor_keys": None,
    "agent.critic_keys": None,
    **{f"agent.{name}": None for name in ("desired_kl", "num_minibatches", "value_clip_range")},
    "agent.advantage_statistics": "minibatch",
    "agent.separate_grad_norms": False,
    "agent.critic_warmup": None,
}
# Up to release 0.2, these envs hid a part of the observation that they now show unless a key says otherwise.
_HIDDEN_BY_DEFAULT = {"rl.envs.minigrid.make_minigrid": "mission", "rl.envs.vizdoom.Doom": "notifications"}
# The compiler keeps a history for each compiled function, under the function's name.
_RENAMED_FUNCTIONS = {"._turn/": "._scan_step/"}


def migrate_config(config: Any, record: Stored) -> None:
    """Migrates a run's `config.yaml`, given as a `DictConfig`. `record` is its migrated provenance."""
    for key, value in _ADDED_SETTINGS.items():
        section, _, leaf = key.rpartition(".")
        node = config[section] if section else config
        if leaf not in list(node):  # A `DictConfig` does not count a key whose value is missing as in it.
            node[leaf] = value
    if record["links"] is None:  # Only releases up to 0.2 recorded no links.
        for env in (config.get("env", {}), *config["eval"]["envs"].values()):
            if (name := _HIDDEN_BY_DEFAULT.get(env.get("_target_"))) and name not in env:
                env[name] = False


def with_added_keys(values: Stored) -> Stored:
    """A config's `essentials`, with a value for each key that was added after the config was written."""
    return essentials(_ADDED_SETTINGS) | _ADDED_ARGUMENTS | values


def differing_keys(one: Stored, other: Stored) -> list[str]:
    """The keys in which two configs' `essentials` differ, whichever releases wrote them."""
    one, other = with_added_keys(one), with_added_keys(other)
    for values in (one, other):
        # 10,000 was the default. Today's default cuts off an env with no time limit at the same step.
        if values.get("eval.max_steps") == ENDLESS_STEPS:
            values["eval.max_steps"] = None
    return [key for key in one | other if key not in one or key not in other or one[key] != other[key]]


def migrate_provenance(record: Stored) -> None:
    """Migrates a run's `provenance.json`."""
    starts = record.get("starts", [])
    overrides = [*record.get("inherited", []), *(word for start in starts for word in start["overrides"])]
    typed = {key_of(word): unescaped(word).partition("=")[2].strip("'") for word in overrides}
    templates = {key: text for key, text in typed.items() if "${seed}" in text}
    _fill(record, ranks=1, links=None, templates=templates)
    for start in starts:
        _fill(start, code={})


def migrate_summary(summary: Stored) -> None:
    """Migrates a run's `summary.json`."""
    if "eval_return" in summary:
        _fill(summary, score=summary["eval_return"], best_score=summary.get("best_eval_return"))
    if "exact" in summary:
        _fill(summary, inexact=None if summary["exact"] else "an earlier resume was not exact")


def migrate_study(attributes: Stored) -> Stored:
    """The user attributes of a search's Optuna study. Release 0.1 always maximised the return."""
    return {"goals": ["maximize", "eval/return"]} | attributes


def migrate_checkpoint(saved: Stored) -> Stored:
    """Migrates whichever parts of a checkpoint were read. A resume also needs `migrate_learner`."""
    if blueprint := saved.get("blueprint"):
        _fill(blueprint, seed=0, wrappers=[], critic_net={}, memory_net={}, structure=None, dataset=None)
        _fill(blueprint["spec"], read_by_dtype=True)  # Up to release 0.2, a dtype decided the scaling.
    if run := saved.get("run"):
        _fill(run, attributes={}, unsaved=[], compile={}, callbacks={}, stopped_at=None)
        _fill(run, origin=None, hooks=None)
        _fill(run, inexact=[] if run["exact"] else ["an earlier resume was not exact"])
        _fill(run["tally"], outcomes={}, highest=None)
        _rename_functions(run)
    if source := saved.get("source"):
        if "workers" in source:
            _fill(source, in_flight_notes=({}, 0))
            for worker in source["workers"]:
                _fill(worker, streams=None, compile={})
                _rename_functions(worker)
        for collector in source.get("workers", [source] * ("envs" in source)):  # An offline run has none.
            _fill(collector, new_seed=None)
            _migrate_envs(collector)
    if saved["format"]["format"] < 2:
        _migrate_attributes(saved)
    for attributes in run["attributes"].values() if run else ():
        match attributes.get("needs"):  # It was a tuple, which a changed key replaced. That key restores it.
            case ("sequence", *_):
                del attributes["needs"]
    return saved


def _migrate_attributes(saved: Stored) -> None:
    """In format 1, the attributes of agents, policies and callbacks had a tree format of their own."""
    run = saved.get("run") or {}
    unscored = (weights for _, weights in run.get("unscored", ()))
    holders = [saved.get("policy"), saved.get("best"), *unscored]
    every = [run.get("attributes"), *(weights.get("_attributes") for weights in holders if weights)]
    for state in run.get("callbacks", {}).values():
        match state:  # Anything else is from a callback's `state_dict`.
            case tuple([{"": dict()} as changes, list()]):
                every.append(changes)
    for attributes in (attributes for changes in every if changes for attributes in changes.values()):
        attributes.update({name: _tree(state) for name, state in attributes.items()})


def _tree(state: Any) -> Any:
    """The tree that a `ModuleReader` gives for the value whose state in format 1 was `state`."""
    from rl.state.trees import Reader, array_tree

    match state:
        case "known", name:
            return "same", name
        case "bytes", digits:
            return bytes.fromhex(digits)
        case "number", dtype, digits:
            return "number", dtype, bytes.fromhex(digits)
        case "array", values:
            return array_tree(values)
        case "tensor", values, *details:
            return "tensor", array_tree(values.numpy()), *details
        case "mapping", kind, pairs, factory:
            return "mapping", kind, tuple((_tree(key), _tree(item)) for key, item in pairs), factory, None
        case "sequence", kind, items, maxlen:
            trees = sorted(map(_tree, items), key=repr) if kind in ("set", "frozenset") else map(_tree, items)
            return "sequence", kind, tuple(trees), maxlen, None
        case "random", "RandomState", (bits, key, position, has_gauss, gauss):
            named = {"bit_generator": bits, "state": {"key": key, "pos": position}}
            return "random", "RandomState", Reader()(named | {"has_gauss": has_gauss, "gauss": gauss})
        case "random", _, inner if hasattr(inner, "numpy"):
            return "torch_random", array_tree(inner.numpy())
        case "random", kind, inner:
            return "random", kind, Reader()(inner)
        case "state_dict", inner, beside:
            return "state_dict", _tree(inner), _tree(beside)
        case "object", kind, fields:
            return "object", kind, tuple((name, _tree(field)) for name, field in fields.items())
    return state


def _rename_functions(state: Stored) -> None:
    for old, new in _RENAMED_FUNCTIONS.items():
        state["compile"] = {key.replace(old, new): history for key, history in state["compile"].items()}


def _migrate_envs(collector: Stored) -> None:
    """Each backend's state is recognised by its keys. `None` marks what was not saved."""
    envs = collector["envs"]
    _fill(envs, sums={})
    if "snapshots" in envs:  # Gymnasium envs.
        _fill(envs, raced=False, successes=[])
        for snapshot in filter(None, envs["snapshots"]):
            _fill(snapshot, first_seed=snapshot["seed"], called=[], touched={}, streams=None)
            if "state" not in snapshot:  # The episode is restored by playing it again.
                _fill(snapshot, seeded=snapshot["random_at_reset"] is None)
                _fill(snapshot, events=[], attributes=None, streams_after=None, unknown=[])
        return
    # Release 0.1 saved no seed for an env's random streams. Any seed will do, if collectors' seeds differ.
    seed = zlib.crc32(collector["generator"].numpy().tobytes()) >> 1
    if "host_generator" in envs:  # A TorchEnv.
        _fill(envs, seed=seed, first_seed=None, streams={}, called=False)
    elif "finished" in envs:  # An external vector env.
        _fill(envs, successes=[])
    elif "state" in envs:  # A TorchSimulator.
        _fill(envs, seed=seed, first_seed=None, streams={}, touched={}, finals=False)


def migrate_learner(saved: Stored, agent: Any, compiles: bool) -> list[str]:
    """Fills in what a checkpoint lacks from the newly built `agent` that is about to load it.

    Returns the reasons why the resume cannot be exact.
    """
    import torch

    from rl.accel.optimizer import Optimizer
    from rl.agents.critic import Critic
    from rl.agents.discrete_sac import DiscreteSAC
    from rl.agents.off_policy import UpdateSchedule
    from rl.state.random_streams import global_streams

    weights, run = saved["agent"], saved["run"]
    is_from_0_1 = "frozen" not in run
    for path, module in agent.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        if isinstance(module, UpdateSchedule) and f"{prefix}_extra_state" in weights:
            _fill(weights[f"{prefix}_extra_state"], ratio=module.ratio, credit=0.0)
        elif isinstance(module, DiscreteSAC) and f"{prefix}entropy_share" not in weights:
            # Up to release 0.2, the defaults were the paper's.
            module.as_published = True
            weights[f"{prefix}entropy_share"] = torch.tensor(0.98, dtype=torch.float64)
        elif isinstance(module, Critic) and not any(key.startswith(f"{prefix}net.") for key in weights):
            # In release 0.1, the critic was the bare network.
            for key in [key for key in weights if key.startswith(prefix)]:
                weights[f"{prefix}net.{key.removeprefix(prefix)}"] = weights.pop(key)
        elif is_from_0_1 and isinstance(module, Optimizer) and f"{prefix}means" in weights:
            _pad_moments(weights, prefix, module)
    if not is_from_0_1:
        return []

    run["frozen"] = [name for name, parameter in agent.named_parameters() if not parameter.requires_grad]
    _fill(run, other_random=global_streams()["other_random"])
    # Staggered envs' shortened first episodes counted in the metrics.
    _fill(run["tally"], whole=torch.ones(saved["blueprint"]["spec"]["num_envs"], dtype=torch.bool))
    # Networks had no training modes, and optimisers and traces had other rules.
    if not all(map(_is_in_shipped_networks, agent.modules())):
        return ["release 0.1 trained agents and networks of your own otherwise"]
    return ["release 0.1 trained compiled otherwise"] if compiles else []


def _pad_moments(weights: Stored, prefix: str, optimizer: Any) -> None:
    """Release 0.1 did not train the parameters that a subclass added. They come last, and start at zero."""
    import torch

    optimizer.bind()
    ends = torch.tensor([parameter.numel() for parameter in optimizer._trained]).cumsum(0)
    known = len(weights[f"{prefix}means"])
    if (added := int(ends[-1]) - known) > 0:
        for name in (f"{prefix}means", f"{prefix}squares"):
            weights[name] = torch.nn.functional.pad(weights[name], (0, added))
        weights[f"{prefix}counts"] = weights[f"{prefix}counts"] * (ends <= known).unsqueeze(1)


def _is_in_shipped_networks(module: Any) -> bool:
    from torch import nn

    layers = (nn.Sequential, nn.ModuleList, nn.ParameterList, nn.Conv2d, nn.ReLU)
    return is_shipped(type(module).__module__) or (type(module) in layers and "forward" not in vars(module))


def _fill(stored: Stored, **missing: Any) -> None:
    for key, value in missing.items():
        stored.setdefault(key, value)
