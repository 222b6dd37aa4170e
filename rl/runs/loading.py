"""Opening a saved policy."""

import os
from pathlib import Path
from typing import Any

import torch
from hydra.utils import get_object
from torch import nn

from rl.config.parts import make_agent
from rl.core.errors import ConfigError
from rl.core.spec import EnvSpec
from rl.runs.checkpoints import Checkpoints
from rl.runs.past_run import add_import_paths
from rl.runs.saved_policy import SavedPolicy


def open_policy(run_dir: str | os.PathLike[str], which: str | int) -> SavedPolicy:
    folder = Path(run_dir).expanduser().resolve()
    saved = Checkpoints(folder).load(which, ("blueprint", "policy"))
    blueprint = saved["blueprint"]
    # Code that came with a downloaded run folder is never imported.
    paths = [Path(path) for path in blueprint["import_paths"]]
    add_import_paths(str(p) for p in paths if p.is_absolute() and not p.resolve().is_relative_to(folder))
    _refuse_other_calls([blueprint["agent"], blueprint["net"]])
    spec = EnvSpec.from_json(blueprint["spec"])
    with torch.random.fork_rng(devices=[]):
        policy = make_agent(blueprint, spec, torch.device("cpu"), seed=0).policy
    policy.load_state_dict(saved["policy"])
    return SavedPolicy(policy, spec, blueprint["env_steps"])


def _refuse_other_calls(node: Any) -> None:
    """A checkpoint may name torch modules to build, and nothing else to call."""
    if isinstance(node, dict) and "_target_" in node:
        name = node["_target_"]
        try:
            target = get_object(name)
        except ImportError:
            raise ConfigError(
                f"The run's agent needs {name}, which cannot be imported. Add it to PYTHONPATH."
            ) from None
        if not (isinstance(target, type) and issubclass(target, nn.Module)):
            raise ConfigError(f"The checkpoint names {name}, which is no subclass of torch.nn.Module.")
    for item in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _refuse_other_calls(item)
