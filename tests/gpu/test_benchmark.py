"""`python -m benchmarks.gpu`, in its mode for a CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.device_profile import covered
from benchmarks.fastest import PEERS
from tests.commands import ROOT


def test_overlapping_kernels_count_once():
    assert covered([(5, 6), (0, 3), (1, 2), (2.5, 4)]) == 5


def tiny(*arguments):
    output = Path("results.json").resolve()
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--output", output, *arguments]
    return subprocess.run(command, cwd=ROOT).returncode, json.loads(output.read_text())["rows"]


@pytest.mark.slow
@pytest.mark.skipif(not PEERS.exists(), reason="needs `make bench-setup`")
def test_every_row_has_a_ratio_and_a_rounds_work():
    code, rows = tiny()
    assert rows.pop("solve")["compile=auto"]["seconds"][0] < 1e3
    assert code == 0 and len(rows) == 4
    for row in rows.values():
        eager, compiled = row["compile=false"], row["compile=true"]
        assert eager["round"]["kernels"] > compiled["round"]["kernels"] > 0
        assert len(eager["over_rejax"]) == len(compiled["over_rejax"]) == 3


@pytest.mark.slow
def test_it_goes_on_after_a_contender_fails():
    code, rows = tiny("sac", "--peers", "missing")
    assert code == 1 and "not installed" in rows["sac"]["rejax"]["error"]
    assert len(rows["sac"]["compile=true"]["by_turn"]) == 2
