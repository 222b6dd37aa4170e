"""docs/reference.md against the code."""

import ast
import inspect
import re
from enum import Enum
from importlib import import_module

import pytest
from gymnasium import spaces

from rl.core.rows import Transitions, Windows
from rl.core.spec import EnvSpec
from tests.commands import ROOT

PAGE = (ROOT / "docs/reference.md").read_text()
# The agents that users are invited to copy, and so may import only public names.
COPIED = "dagger td3 dqn epsilon_greedy crossq tqc droq td7 discrete_sac qrdqn rainbow pqn vdn qmix maddpg"
COPIED += " flashsac"


def first_column(text):
    cells = re.findall(r"^\| (.*?) \|", text, re.MULTILINE)
    return [entry for cell in cells for entry in re.findall(r"`(.*?)`", cell)]


def listed():
    """(module, dotted name, its signature or "") for each entry under a module's heading."""
    for module, text in re.findall(r"^### `(rl.*?)`\n(.*?)(?=^#|\Z)", PAGE, re.MULTILINE | re.DOTALL):
        for entry in first_column(text):
            yield module, *re.fullmatch(r"([\w.]+)(.*)", entry).groups()


class Shown(str):
    __slots__ = ()
    __repr__ = str.__str__


def shown(default):
    if isinstance(default, Enum):
        return Shown(f"{type(default).__name__}.{default.name}")
    return Shown("...") if inspect.isfunction(default) else default


def signature(function):
    """The parameters' names, kinds and defaults, without `self` and without annotations."""
    if inspect.isclass(function) and not issubclass(function, tuple):
        function = function.__init__
    parameters = [
        parameter.replace(annotation=parameter.empty, default=shown(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def find(module, name):
    """The object, or None for an attribute that only instances have."""
    owner, _, member = name.partition(".")
    found = getattr(import_module(module), owner)
    if not member or hasattr(found, member):
        return getattr(found, member) if member else found
    ours = [kind for kind in found.__mro__ if kind.__module__.startswith("rl.")]
    source = "".join(map(inspect.getsource, {inspect.getmodule(kind) for kind in ours}))
    annotated = any(member in inspect.get_annotations(kind) for kind in ours)
    assert annotated or re.search(rf'self\.{member}\b|"{member}"', source), f"{module} has no {name}"
    return None


def test_each_name_exists_and_has_the_signature_shown():
    entries = list(listed())
    assert len(entries) > 200
    for module, name, written in entries:
        found = find(module, name)
        if written or inspect.isfunction(found) or inspect.ismethod(found):
            assert written == signature(found), f"{module}.{name}"


def imported_names(path):
    """Each (module, name) that a file takes from `rl`, also as an attribute of an imported module."""
    nodes, modules = list(ast.walk(ast.parse(path.read_text()))), {"rl": "rl"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "rl":
            for alias in node.names:
                if (ROOT / node.module.replace(".", "/") / f"{alias.name}.py").exists():
                    modules[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                else:
                    yield node.module, alias.name
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            yield modules[node.value.id], node.attr


def test_the_examples_and_the_agents_to_copy_import_only_listed_names():
    files = [*ROOT.glob("examples/*.py"), *(ROOT / f"rl/agents/{name}.py" for name in COPIED.split())]
    imported = {name for path in files for name in imported_names(path)}
    assert {("rl", "fit"), ("rl.ops.losses", "mask_weights"), ("rl.agents.ppo", "PPO")} <= imported
    assert not imported - {(module, name) for module, name, _ in listed()}


@pytest.mark.parametrize("batch", [Transitions, Windows])
def test_a_replay_batchs_table_has_its_fields(batch):
    table = re.search(rf"get \[?`{batch.__name__}`.*?\n\n(.*?)\n\n", PAGE, re.DOTALL)[1]
    assert tuple(first_column(table)) == batch._fields


def test_an_observations_entries_have_the_names_shown():
    part = spaces.Discrete(2)
    pair = spaces.Tuple((part, part))
    for space in (spaces.Dict(goal=part, image=part), pair, spaces.Dict(arm=pair)):
        names = EnvSpec(space, part).observation_fields
        assert "| " + ", ".join(f"`{name}`" for name in names) + " |" in PAGE
