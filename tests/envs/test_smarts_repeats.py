"""SMARTS repeats whatever the hash seed of the process that uses it."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

_DRIVE = """
import contextlib, hashlib, random
from rl.envs.smarts import Smarts

digest, choices = hashlib.sha256(), random.Random(0)
with contextlib.closing(Smarts(num_agents=6)) as env:
    env.reset(seed=0)
    for _ in range(60):
        if not env.agents:
            env.reset()
        seen = env.step({car: choices.randrange(4) for car in sorted(env.agents)})[0]
        digest.update(b"".join(seen[car].tobytes() for car in sorted(seen)))
print(digest.hexdigest())
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("smarts"), reason="It needs the smarts extra.")
def test_smarts_repeats_under_any_hash_seed():
    def drive(seed):
        variables = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", _DRIVE], env=variables).split()[-1]

    assert drive("1") == drive("2") == drive("3")
