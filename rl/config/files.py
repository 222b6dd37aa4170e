"""Reading config files, with limits on their size and with errors that name the file."""

import copy
import functools
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rl.config.limits import MOST_DEPTH, MOST_VALUES
from rl.config.nodes import CHOICES, NAMED_SECTIONS
from rl.core.errors import ConfigError

_includes: dict[Path, list[str]] = {}  # For each file that was read, the files in its defaults list.


def load(path: Path) -> tuple[Any, str | None]:
    """The file's config and its `# @package`, which Hydra would miss after a `---` or another comment."""
    try:
        stream = io.StringIO(text := path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    stream.name = str(path)  # For YAML's errors.
    try:
        if "*" in text or len(text) > 2 * MOST_DEPTH:
            _refuse_endless(stream, path)
        stream.seek(0)
        config = OmegaConf.load(stream)
    except yaml.YAMLError as error:
        raise ConfigError(_invalid_yaml(error, path, text)) from None
    except (OmegaConfBaseException, OSError) as error:  # OmegaConf raises OSError for a lone number.
        raise ConfigError(f"{path} is no config: {str(error).splitlines()[0]}") from None
    opening = itertools.takewhile(
        lambda line: line[:1] in "#" or line == "---", map(str.strip, text.splitlines())
    )
    packages = [match[1] for line in opening if (match := re.match(r"#\s*@package:?\s+(\S+)", line))]
    return config, packages[-1] if packages else None


def _invalid_yaml(error: yaml.YAMLError, path: Path, text: str) -> str:
    if (mark := getattr(error, "problem_mark", None)) is None:
        return f"{path} is not valid YAML: {str(error).splitlines()[0]}."
    problem = str(getattr(error, "problem", ""))
    if "duplicate key" in problem:
        fix = " Keep one, and put all of a section's keys under it."
    else:
        fix = " Use spaces, not tabs." if "\t" in "".join(text.split("\n")[mark.line : mark.line + 1]) else ""
    return f"{path}, line {mark.line + 1}, is not valid YAML: {problem}.{fix}"


def load_choice(path: Path) -> tuple[Any, str | None]:
    """Loads a group's file. A dotted key such as `agent.batch_size` is nested, as on the command line."""
    config, package = load(path)
    plain: Any = OmegaConf.to_container(config)
    if isinstance(plain, dict) and (package == "_global_" or (not package and path.parent.name in CHOICES)):
        nested = _nested(plain, path)
        for section in (*CHOICES, *NAMED_SECTIONS, "log", "eval", "score", "checkpoint") if package else ():
            if isinstance(nested.get(section), dict):
                nested[section] = _nested(nested[section], path, f"{section}.")
        config = config if nested == plain else OmegaConf.create(nested)
    return config, package


def _nested(node: dict[Any, Any], path: Path, prefix: str = "") -> dict[Any, Any]:
    """Splits this node's dotted keys. Deeper keys, such as a sweeper's params, may need their dots."""

    def put(into: dict[Any, Any], name: Any, value: Any, where: str) -> None:
        if name not in into:
            into[name] = copy.deepcopy(value)
        elif isinstance(into[name], dict) and isinstance(value, dict):
            for inner, item in value.items():
                put(into[name], inner, item, f"{where}{name}.")
        else:
            raise ConfigError(f"{path} sets {where}{name} twice. Keep one.")

    found: dict[Any, Any] = {}
    for key, value in node.items():
        first, *rest = key.split(".") if isinstance(key, str) else [key]
        put(found, first, functools.reduce(lambda inner, name: {name: inner}, reversed(rest), value), prefix)
    return found


def _refuse_endless(stream: io.StringIO, path: Path) -> None:
    """Checks the size and depth from YAML's events, since building a huge document may never end."""
    sizes: dict[str | None, tuple[int, int]] = {}  # For each anchor: its number of values, and its depth.
    opened: list[list[Any]] = [[None, 0, 0]]  # For each open node: its anchor, values and depth so far.
    for event in yaml.parse(stream, yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader):
        values, depth = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append([event.anchor, 1, 0])
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values, inner = opened.pop()
            sizes[anchor] = values, (depth := inner + 1)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor in [node[0] for node in opened]:
                raise ConfigError(
                    f"In {path}, the anchor &{event.anchor} holds itself. Remove *{event.anchor} from it."
                )
            values, depth = sizes.get(event.anchor, (1, 0))
        elif isinstance(event, yaml.ScalarEvent):
            values = 1
        opened[-1][1:] = opened[-1][1] + values, max(opened[-1][2], depth)
        if len(opened) - 1 + depth > MOST_DEPTH:
            raise ConfigError(f"{path} is nested deeper than the limit of {MOST_DEPTH} levels. Flatten it.")
        if opened[-1][1] > MOST_VALUES:
            raise ConfigError(
                f"{path} holds more than the limit of {MOST_VALUES:,} values. Give data by its path."
            )


def endless_includes() -> ConfigError | None:
    """Explains a `RecursionError` in Hydra: an error that names the file that includes itself, if any."""

    def included(file: Path) -> Iterator[Path]:
        yield from (other for other in _includes if other.as_posix().endswith(tuple(_includes[file])))

    for file in reversed(_includes):
        reached = dict.fromkeys(included(file))
        for _ in _includes:
            reached |= dict.fromkeys(inner for other in list(reached) for inner in included(other))
        if file in reached:
            return ConfigError(
                f"{file} includes itself, through its defaults. Remove the entry that leads back to it."
            )
    return None


def _note_includes(path: Path, config: Any) -> None:
    plain: Any = OmegaConf.to_container(config)
    entries = plain.get("defaults") if isinstance(plain, dict) else None
    names = []
    for entry in entries if isinstance(entries, list) else ():
        for group, choice in entry.items() if isinstance(entry, dict) else [("", entry)]:
            folder = str(group).rpartition(" ")[2].partition("@")[0]
            names += [
                f"{folder}/{str(one).partition('@')[0]}"
                for one in (choice if isinstance(choice, list) else [choice])
            ]
    _includes.pop(path, None)
    _includes[path] = [f"/{name.strip('/').removesuffix('.yaml')}.yaml" for name in names]


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's file reader, through `load_choice`. Hydra's plugin scan refuses any other class name."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, config_path.removesuffix(".yaml") + ".yaml")
        config, package = load_choice(path)
        if "defaults" in config:
            _note_includes(path, config)
        return ConfigResult(self.provider, f"file://{self.path}", config, {"package": package})


def install_reader() -> None:
    """Makes Hydra read its files through `load_choice`. Hydra has no public way to replace its reader."""
    SourcesRegistry.instance().types["file"] = FileConfigSource
