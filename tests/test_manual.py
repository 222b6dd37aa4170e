"""The commands that the README and the manual show, at a small budget, and their links.

A block that follows a line ending in "`mine/PATH`:" is a file, which the page's commands may use.
"""

import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.commands import ROOT, merged, run_here, summary
from tests.training.test_ranks import finished

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(r"python (train|-m rl)|torchrun")
JAX = re.compile(r"env=(playground|craftax|corridor_jax)")
FILE = re.compile(r"`(mine/[^`]+)`:\n\n```(?:python|yaml)\n(.*?)```", re.DOTALL)
TINY = (
    "logger=none",
    "total_steps=1",
    "compile=false",
    "eval.episodes=1",
    "eval.num_envs=1",
    "eval.max_steps=2",
)
TINY += ("vec.num_envs=2", "agent.rollout_steps=8", "hydra.sweeper.n_trials=1", "++agent.minibatch_size=8")
# These take seconds to start, and other tests run them by default.
HEAVY = (
    "smarts",
    "atari",
    "vizdoom",
    "highway",
    "torchrun",
    "joblib",
    "rl.export",
    "--video",
    "num_workers",
    "sweep=",
    "train.py -m",
    "env=mpe",
    "env=harvest",
)


def blocks():
    """A block's commands run in order, in one folder. So do all of a page that tells one story."""
    for page in (page for page in PAGES if page.stem != "robots"):  # tests/simulators runs that one's.
        texts = re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL)
        is_story = page.stem in ("tutorial", "teachers", "data")
        for number, text in enumerate(["".join(texts)] if is_story else texts):
            lines = [line for line in text.splitlines() if COMMAND.match(line)]
            light = [line for line in lines if not any(word in line for word in HEAVY)]
            if "train.py -m" in text or page.stem not in ("README",):
                light = []  # A report needs the sweep before it, and other tests cover the other pages' keys.
            if light:
                yield pytest.param(page, light, id=f"{page.stem}-{number}")
            if light != lines:
                yield pytest.param(page, lines, id=f"{page.stem}-{number}-whole", marks=pytest.mark.slow)


def write_files(page):
    for name, text in FILE.findall(page.read_text()):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def shrunk(words):
    text = " ".join(words)
    if "fork=" in text:
        return [re.sub(r"^total_steps=.*", "total_steps=99", word) for word in words]
    if "resume=" in text:
        return [re.sub(r"^total_steps=.*", "total_steps=40", word) for word in words]
    replay = re.search(
        r"agent=(\w*[^p]qn|\w*sac|td3|ddpg|tqc|crossq|qmix)|sweep=replay|experiment=long", text
    )
    ppo = not replay and not re.search("=a2c|=dagger|=bc|=iql|reinforce|=legged", text)  # No minibatch size.
    searches = re.search("search|=optuna", text) and "best" not in text
    tiny = [o for o in TINY if (ppo or "minibatch" not in o) and (searches or "sweeper" not in o)]
    replay = replay and ("dataset=" not in text or "dataset_share" in text)  # Offline, there is no capacity.
    tiny += ["buffer.capacity=999"] * bool(replay) + ["agent.sequence_length=4"] * ("memory" in text)
    if "penalized_dqn" in text:  # The tutorial reports on a metric of the loss, so there must be an update.
        tiny += ["agent.learning_starts=1", "agent.batch_size=2"]
    if "ppo,a2c" in text:  # A2C has no minibatch size to lower.
        tiny = [*(o for o in tiny if "minibatch" not in o), "agent.rollout_steps=64"]
    words = [re.sub(r"^seed=(0,1,|range).*", "seed=0,1", word) for word in words]
    flags = re.sub(r"--config-dir examples", f"--config-dir={ROOT / 'examples'}", shlex.join(words))
    return merged(*shlex.split(flags.replace("--config-dir ", "--config-dir=")), *tiny)


@pytest.mark.parametrize(("page", "lines"), list(blocks()))
def test_the_commands_run(page, lines):
    if JAX.search(" ".join(lines)) and not find_spec("craftax"):
        pytest.skip("make test-jax runs these.")
    write_files(page)
    for line in lines:
        if "RUN_DIR" in line and not Path("RUN_DIR").exists():
            run_here("train.py", *shrunk(["hydra.run.dir=RUN_DIR"]))
        if "smarts" in line and not find_spec("smarts"):
            continue
        program, *words = shlex.split(line, comments=True)
        if program == "torchrun":
            finished(*words[:2], ROOT / words[2], *shrunk(words[3:]))
        elif words[0] == "-m":
            run_here(*words[1:])
        else:
            arguments = shrunk(words[1:])
            run_here(words[0], *sorted(arguments, key=lambda word: not word.startswith("-")))
    runs = [path.parent for path in Path().rglob("config.yaml")]
    assert runs
    assert {summary(run)["status"] for run in runs} == {"finished"}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r'(?:\]\(|src=")(?!https:)([^)#"]*)#?([^)"]*)', page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                prose = re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)
                titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
                ], (page.name, target, anchor)
