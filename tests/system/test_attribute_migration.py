"""Attributes from a checkpoint of format 1 become the trees that today's reader gives."""

import collections
import random
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from rl.runs import archive
from rl.runs.migrations import migrate_checkpoint
from rl.state.module_trees import ModuleReader

ONES, KNOWN, LAYER = torch.ones(2), nn.Identity(), nn.Identity()
LAYER.calls = 3
EMPTY = ("mapping", "OrderedDict", [], None)
CALLS = ("mapping", "dict", [(("sequence", "tuple", ["", "calls"], None), 3)], None)
STORED = {
    "known": (KNOWN, ("known", "net")),
    "function": (len, ("constant", "len")),
    "number": (np.float32(1), ("number", "<f4", "0000803f")),
    "array": (np.arange(3), ("array", np.arange(3))),
    "tensor": (ONES.bfloat16(), ("tensor", ONES, "torch.bfloat16", "cpu", False)),
    "set": ({b"a", 2}, ("sequence", "set", [("bytes", "61"), 2], None)),
    "deque": (collections.deque([1], 2), ("sequence", "deque", [1], 2)),
    "defaultdict": (collections.defaultdict(int, a=1), ("mapping", "defaultdict", [("a", 1)], "int")),
    "object": (
        types.SimpleNamespace(b=1, a=b""),
        ("object", "SimpleNamespace", {"b": 1, "a": ("bytes", "")}),
    ),
    "module": (LAYER, ("state_dict", EMPTY, CALLS)),
    "python": (own := random.Random(1), ("random", "Random", own.getstate())),
    "numpy": (own := np.random.default_rng(1), ("random", "Generator", own.bit_generator.state)),
    "legacy": (own := np.random.RandomState(1), ("random", "RandomState", own.get_state())),
    "torch": (own := torch.Generator(), ("random", "Generator", own.get_state())),
}


@pytest.mark.parametrize("kind", STORED)
def test_each_kind_is_converted_wherever_it_is_stored(kind):
    value, state = STORED[kind]
    changes = {"": {"x": state}}
    weights = {"_attributes": changes}
    callbacks = {"plain": (changes, []), "with_state_dict": {"x": ("bytes", "61")}}
    run = {"exact": True, "tally": {}, "attributes": changes, "unscored": [({}, weights)]}
    archive.write(Path("file"), {"policy": weights, "best": weights, "run": run | {"callbacks": callbacks}})
    saved = migrate_checkpoint(archive.read(Path("file")) | {"format": {"format": 1}})
    run, wanted = saved["run"], {"": {"x": ModuleReader({id(KNOWN): "net"})(value)}}
    found = [each["_attributes"] for each in (saved["policy"], saved["best"], run["unscored"][0][1])]
    assert [*found, run["attributes"], run["callbacks"]["plain"][0]] == [wanted] * 5
    assert run["callbacks"]["with_state_dict"] == {"x": ("bytes", "61")}
