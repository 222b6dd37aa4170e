"""`vec.stagger`, for a batched env that cannot be staggered."""

import inspect
from collections.abc import Sequence

from rl.config.given import Given
from rl.config.keys import key_of
from rl.config.nodes import Config, located
from rl.core.errors import ConfigError


def with_stagger_settled(config: Config, overrides: Sequence[str], given: Given) -> Config:
    """A `TorchSimulator` keeps its own clocks. So the default is turned off for it, and a request refused."""
    if config["vec"].get("stagger") is not True:
        return config
    from rl.envs.batched import TorchSimulator

    node = config["env"].get("batched") or config["env"]
    if not isinstance(node, dict) or "_target_" not in node:
        return config
    target = located(given.get("env", node["_target_"]) if node is config["env"] else node["_target_"], "env")
    if not (inspect.isclass(target) and issubclass(target, TorchSimulator)):
        return config
    if "vec.stagger" in map(key_of, overrides):
        raise ConfigError(
            f"vec.stagger cannot cut the episodes of {target.__name__}, since a TorchSimulator keeps its own "
            "clocks. Leave it out, and start those clocks at random in the simulator's reset."
        )
    return config | {"vec": config["vec"] | {"stagger": False}}
