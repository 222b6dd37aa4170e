"""Interpolations such as ${env.size}, which must follow the env when evaluation changes that."""

import contextlib
from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rl.config.nodes import Config
from rl.config.secrets import scrubbed_config
from rl.core.errors import ConfigError

Links = dict[str, str]  # As written, by dotted key.


def links_of(composed: Any) -> Links:
    """Those in the env, its wrappers, and the user's own top-level keys. None holds a credential."""
    written: Any = OmegaConf.to_container(composed)
    own = {key: node for key, node in written.items() if key in ("env", "wrappers") or key.startswith("_")}
    return {
        key: text
        for key, text in _nodes(own)
        if isinstance(text, str) and "${" in text and scrubbed_config(text, key) == text.replace("${", r"\${")
    }


def followed(before: Config, env: Config, changes: Config, links: Links, what: str) -> Config:
    """The config with this `env`, and with new values for the links, but for those that `changes` sets."""
    keys = {key for key, _ in _nodes(before | {"env": env})} - {key for key, _ in _nodes({"env": changes})}
    holding = {key: text for key, text in links.items() if key in keys and _holds(before, key, text)}
    if not holding:
        return before | {"env": env}
    config = _linked(before | {"env": env}, holding)
    try:
        sections = {key: OmegaConf.to_container(config[key], resolve=True) for key in ("env", "wrappers")}
    except OmegaConfBaseException as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(
            f"With {what}, {error.full_key} has no value: {cause}. Give that key too."
        ) from None
    return before | sections


def _holds(config: Config, key: str, text: str) -> bool:
    """A later start may have overridden it, and some, such as ${now:}, never give the same twice."""
    with contextlib.suppress(OmegaConfBaseException):
        return bool(
            OmegaConf.select(_linked(config, {key: text}), key) == OmegaConf.select(_linked(config, {}), key)
        )
    return False


def _linked(config: Config, links: Links) -> Any:
    linked = OmegaConf.create(config, flags={"allow_objects": True})
    for key, text in links.items():
        OmegaConf.update(linked, key, text, merge=False)
    return linked


def _nodes(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each value by its dotted key, and each section too."""
    for name, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield f"{path}{name}", value
        if isinstance(value, (dict, list)):
            yield from _nodes(value, f"{path}{name}.")
