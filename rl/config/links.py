"""Links: interpolations such as ${env.size}, which are resolved again when evaluation changes the env."""

import contextlib
import functools
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rl.config.nodes import Config, walk
from rl.config.secrets import scrubbed_config
from rl.core.errors import ConfigError

Links = dict[str, str]  # The text of each interpolation, by its dotted key.
_nodes = functools.partial(walk, into=(dict, list))


def links_of(composed: Any) -> Links:
    """The links in `env`, in `wrappers` and in the user's top-level keys, unless they hold a credential."""
    written: Any = OmegaConf.to_container(composed)
    sections = {
        key: node for key, node in written.items() if key in ("env", "wrappers") or key.startswith("_")
    }
    return {
        key: text
        for key, text in _nodes(sections)
        if isinstance(text, str) and "${" in text and scrubbed_config(text, key) == text.replace("${", r"\${")
    }


def followed(before: Config, env: Config, changes: Config, links: Links, what: str) -> Config:
    """The config with `env` in place and its links resolved again. A key that `changes` sets is kept."""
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


def relinked(before: Config, after: Config, links: Links) -> Config:
    """`after`, with each link resolved again that held in `before`, and whose own value has not changed."""
    was, now = dict(_nodes(before)), dict(_nodes(after))
    holding = {
        k: text for k, text in links.items() if k in now and was.get(k) == now[k] and _holds(before, k, text)
    }
    if not holding:
        return after
    config = _linked(after, holding)
    return after | {key: OmegaConf.to_container(config[key], resolve=True) for key in ("env", "wrappers")}


def _holds(config: Config, key: str, text: str) -> bool:
    """Whether the link still gives the saved value. An override or a ${now:} breaks a link."""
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
