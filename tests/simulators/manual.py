"""The commands of docs/robots.md, at a small size. The simulators' tests run them."""

import re
import shlex

from tests.commands import ROOT, resume, run_here, train
from tests.test_manual import COMMAND

ROBOTS = ROOT / "docs/robots.md"


def robots_commands():
    lines = "".join(re.findall(r"```bash\n(.*?)```", ROBOTS.read_text(), re.DOTALL)).splitlines()
    return list(filter(COMMAND.match, lines))


def run_small(line, folder, *overrides):
    """A run has 24 env steps, and 48 after a resume."""
    _, program, *words = shlex.split(line.replace("--config-dir ", "--config-dir="), comments=True)
    if program == "-m":
        run_here(*words, *(["--episodes=2"] if words[0] == "rl.evaluate" else []))
    elif words[0].startswith("resume="):
        resume("RUN_DIR", "total_steps=48")
    else:
        small = ["vec.num_envs=1", "agent.rollout_steps=24", "total_steps=24", "eval.num_envs=1"]
        small += ["buffer.capacity=999"] if "agent=sac" in words else ["agent.num_minibatches=2"]
        assert train(folder, *words, *small, *overrides)["status"] == "finished"
