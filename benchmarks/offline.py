"""`bc`, `td3_bc` and `iql` beside d3rlpy's, on HalfCheetah steps from a half-trained SAC policy.

Both sides get the same data, networks, batches and updates, on one thread. They take turns, which are timed
in CPU seconds, and are then scored on the same episodes. The policy and its dataset stay in `--folder`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import rl
from benchmarks.common import ROOT, Samples, command, compare, show
from rl.core.callback import Callback, RunView
from rl.datasets.files import Dataset
from rl.vec import make_vec

_SAC = "env=half_cheetah agent=sac total_steps=70000 net.hidden=[128,128] agent.batch_size=128"
# Chosen on seed 100 for so few updates, which are too few for the papers' long horizon and slow targets.
_CRITICS = {"gamma": 0.9, "tau": 0.05}
AGENTS = {"bc": {}, "td3_bc": _CRITICS | {"alpha": 0.2}, "iql": _CRITICS | {"beta": 0.3}}
_EPISODES, _SCORED, _TURNS = 200, 20, 10


def recorded(folder: Path) -> None:
    """Fills `folder` with the run `sac`, its dataset `data`, and the same steps as d3rlpy takes them."""
    if not (folder / "sac").exists():
        subprocess.run(command(str(folder / "sac"), *_SAC.split()), check=True)
    if not (folder / "data").exists():
        options = f"--episodes={_EPISODES}", "--stochastic", f"--output={folder / 'data'}"
        subprocess.run([sys.executable, "-m", "rl.record", folder / "sac", *options], check=True)
    episodes = list(Dataset(str(folder / "data")))
    fields = [(e.observations[:-1], e.actions, e.rewards, e.terminations, e.truncations) for e in episodes]
    joined = (np.concatenate(parts, dtype=np.float32) for parts in zip(*fields, strict=True))
    names = "observations", "actions", "rewards", "terminals", "timeouts"
    np.savez(folder / "steps.npz", **dict(zip(names, joined, strict=True)))
    print(f"The data's mean return: {statistics.fmean(e.rewards.sum() for e in episodes):,.0f}")


def mean_return(act: Callable[[np.ndarray], Any]) -> float:
    envs = make_vec("HalfCheetah-v5", _SCORED)
    (observations, _), total = envs.reset(seed=1000), 0.0
    for _ in range(1000):  # Every episode has this length.
        observations, rewards, *_ = envs.step(np.asarray(act(observations), np.float32))
        total += rewards.mean()
    envs.close()
    return total


class _InTurns(Callback):
    """After each of our turns, the peer makes as many updates. The first turn, which compiles, is untimed."""

    def __init__(self, ask: Callable[[Any], Any], updates: int) -> None:
        self._ask, self._updates, self._began = ask, updates, 0.0
        self.rates: Samples = {"Manyfold": [], "d3rlpy": []}

    def on_round(self, run: RunView) -> None:
        if run.env_steps % self._updates:
            return
        seconds = time.process_time() - self._began, self._ask(self._updates)
        for rates, taken in zip(self.rates.values(), seconds, strict=True):
            rates += [self._updates / taken] * (run.env_steps > self._updates)
        self._began = time.process_time()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """These runs are never resumed."""


def trained(agent: str, seed: int, options: argparse.Namespace) -> tuple[Samples, float, float]:
    """Each side's updates a second, and then our return and theirs."""
    keys = AGENTS[agent] | {"batch_size": options.batch_size, "learning_rate": 3e-3}
    settings = json.dumps(keys | {"hidden": [options.width] * 2, "updates": options.updates})
    arguments = "-m", "benchmarks.d3rlpy_process", options.folder / "steps.npz", agent, str(seed), settings
    overrides = (
        f"env=half_cheetah agent={agent} tuned=none seed={seed} total_steps={options.updates} compile=true "
        f"net.hidden=[{options.width},{options.width}] agent.learning_rate_schedule=cosine logger=none "
        "eval.episodes=0 checkpoint.every=0"
    ).split() + [f"agent.{key}={value}" for key, value in keys.items()]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    with (
        subprocess.Popen([options.python, *arguments], **pipes) as peer,
        tempfile.TemporaryDirectory() as run,
    ):

        def ask(request: Any) -> Any:
            print(json.dumps(request), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        turns, data = _InTurns(ask, options.updates // _TURNS), f"dataset={options.folder / 'data'}"
        policy = rl.fit(*overrides, data, callbacks=[turns], folder=Path(run, "run")).policy
        return turns.rates, mean_return(policy.batch), mean_return(lambda seen: ask(seen.tolist()))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.offline", description=__doc__)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=AGENTS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--updates", type=int, default=6_000, help="a multiple of 1,000")
    parser.add_argument("--width", type=int, default=128, help="of each of the two hidden layers")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--folder", type=lambda text: Path(text).resolve(), default=ROOT / "runs/offline")
    parser.add_argument("--python", default=ROOT / ".venv-d3rlpy/bin/python", help="the one that has d3rlpy")
    options = parser.parse_args()
    recorded(options.folder)
    print(f"SAC's deterministic return: {mean_return(rl.load_policy(options.folder / 'sac').batch):,.0f}")
    for agent in options.agents:
        rates: Samples = {}
        for seed in options.seeds:
            more, ours, theirs = trained(agent, seed, options)
            rates = {side: rates.get(side, []) + figures for side, figures in more.items()}
            print(f"{agent}, seed {seed}: return {ours:,.0f}, and d3rlpy's {theirs:,.0f}", flush=True)
        show(agent, rates, "updates a CPU second")
        compare("Over d3rlpy", *rates.values(), target=2)


if __name__ == "__main__":
    main()
