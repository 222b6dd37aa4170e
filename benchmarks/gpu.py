"""Training on a GPU, beside Rejax on the same card: python -m benchmarks.gpu [ROW ...]

Both have the same networks, batches and number of updates, and multiply in TF32, as JAX does by default.
All compile at once, and then take turns. A contender that fails leaves its error in the results.
"""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import fastest
from benchmarks.common import ROOT, compare, in_turns, quartiles, seconds_to, show
from benchmarks.turns import Contender, ContenderError, Profiled, manyfold

PEER, MOST_PPO = "rejax", 20e6  # The second is the target of the first row, in steps a second on an H100.
COMMON = "env=pendulum vec=gpu tuned=none tuned_vec=none precision=tf32 total_steps=1e12 log.every=1e12"


class Row(NamedTuple):
    peer: str
    theirs: dict[str, Any]
    ours: str
    round_steps: int  # Of one seed.
    rounds: int  # In a turn.
    seeds: int = 1

    def first_rounds(self, turns: int) -> int:
        """Just past a power of two, so that compile's next check of its traces comes after the turns."""
        return 2 ** ((turns + 1) * (self.rounds + 1)).bit_length() + 2


def _ppo(envs: int, steps: int, minibatches: int, epochs: int, hidden: list[int], activation: str) -> Row:
    theirs = {"num_envs": envs, "num_steps": steps, "num_epochs": epochs, "num_minibatches": minibatches}
    theirs |= {"max_grad_norm": 0.5, "agent_kwargs": {"activation": activation, "hidden_layer_sizes": hidden}}
    ours = fastest.ppo(envs, steps, envs * steps // minibatches, epochs, hidden)
    return Row("rejax.PPO", theirs, f"{ours} net.activation={activation}", envs * steps, 10)


def _sac(envs: int, updates: int, batch: int, width: int) -> Row:
    theirs = {"num_envs": envs, "num_epochs": updates, "batch_size": batch, "fill_buffer": batch}
    theirs |= {"buffer_size": 2**17, "hidden_layer_sizes": [width, width]}
    ours = (
        f"agent=sac vec.num_envs={envs} agent.replay_ratio={updates / envs} agent.batch_size={batch} "
        f"agent.learning_starts={batch} buffer.capacity={2**17} net.hidden=[{width},{width}]"
    )
    return Row("rejax.SAC", theirs, ours, envs, 50)


def rows(tiny: bool) -> dict[str, Row]:
    def size(full: int) -> int:
        return max(full // 1024, 2) if tiny else full

    small, robot = ([size(width) for width in each] for each in ([64, 64], [512, 256, 128]))
    return {
        "ppo-65536": _ppo(size(65_536), 16, 8, 2, small, "tanh"),
        "ppo-robot": _ppo(size(4096), 24, 4, 5, robot, "elu"),
        "sac": _sac(size(64), size(16), size(256), size(256)),
        "128-seeds": _ppo(size(1024), 8, size(16), 3, small, "tanh")._replace(seeds=size(128), rounds=3),
    }


def contenders(row: Row, device: str, peers: Path) -> dict[str, Contender]:
    """`compile=auto` is `cudagraphs` on a GPU. Beside `true`, it shows whether that is the right choice."""
    theirs = partial(fastest.peer, row.peer, row.theirs | {"seeds": row.seeds}, python=peers)
    ours = {
        f"compile={mode}": partial(
            manyfold, f"{COMMON} {row.ours} device={device} compile={mode}", seeds=row.seeds
        )
        for mode in (("cudagraphs", "true") if device == "cuda" else ("false", "true"))
    }
    return {name: Contender(maker) for name, maker in ({PEER: theirs} | ours).items()}


def measure(row: Row, each: dict[str, Contender], found: dict[str, Any], turns: int) -> None:
    """Adds each contender's speeds to what has been `found` of it, and for ours a round's work."""
    steps = row.rounds * row.round_steps * row.seeds

    def ask(name: str, request: int) -> Any:
        return _noting_errors(found[name], partial(each[name].ask, request, 60))

    for name, speeds in in_turns({name: partial(ask, name, steps) for name in each}, turns).items():
        if "error" not in found[name]:
            found[name] |= {"steps_a_second": statistics.median(speeds), "by_turn": speeds}
    for name in (name for name in each if name != PEER):
        if (activity := ask(name, Profiled(steps // 3))) and not activity.kernels:
            found[name]["error"] = "Torch's profiler saw no kernel. It needs CUPTI, and the right to use it."
        elif activity:
            rounds = activity.steps / (row.round_steps * row.seeds)
            # Profiling slows the host, so the round's time is that of the other turns.
            seconds = row.round_steps * row.seeds / found[name]["steps_a_second"]
            found[name]["round"] = {
                "kernels": activity.kernels / rounds,
                "launches": activity.launches / rounds,
                "ms": 1000 * seconds,
                "idle_ms": 1000 * max(seconds - activity.busy_seconds / rounds, 0),
            }
        if "by_turn" in found[name] and "by_turn" in found[PEER]:
            found[name]["over_rejax"] = quartiles(found[name]["by_turn"], found[PEER]["by_turn"])


def _noting_errors(found: dict[str, Any], work: Callable[[], Any]) -> Any:
    """None once anything has failed."""
    try:
        return None if "error" in found else work()
    except (ContenderError, SystemExit) as error:
        found["error"] = str(error)
        return None


def report(title: str, found: dict[str, Any]) -> None:
    show(title, {name: own["by_turn"] for name, own in found.items() if "by_turn" in own}, "steps a second")
    for name, own in found.items():
        if "over_rejax" in own:
            compare(f"{name} over Rejax", own["by_turn"], found[PEER]["by_turn"], 1)
        if "round" in own:
            print(f"  {name}, a round:", ", ".join(f"{v:,.1f} {key}" for key, v in own["round"].items()))
        if "error" in own:
            print(f"  {name} FAILED: {own['error']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of: {', '.join(rows(False))}, solve")
    parser.add_argument("--tiny", action="store_true", help="run the same code on the CPU, at tiny sizes")
    parser.add_argument(
        "--peers", type=Path, default=fastest.PEERS, help="a Python with Rejax and CUDA's JAX"
    )
    parser.add_argument("--output", type=Path, default=ROOT / "runs/gpu-benchmarks.json")
    given = parser.parse_args()
    if unknown := set(given.rows) - {*rows(False), "solve"}:
        parser.error(f"there is no row {unknown.pop()}")
    if not (given.tiny or torch.cuda.is_available()):
        sys.exit("There is no CUDA GPU. --tiny runs the same code on the CPU.")
    device, turns = ("cpu", 2) if given.tiny else ("cuda", 5)
    # JAX then fails where it has no GPU, and leaves the others some of the card's memory.
    os.environ.update(JAX_PLATFORMS=device, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    chosen = {name: row for name, row in rows(given.tiny).items() if name in (given.rows or [name])}
    every = {name: contenders(row, device, given.peers) for name, row in chosen.items()}
    found: dict[str, Any] = {name: {label: {} for label in each} for name, each in every.items()}
    card = "CPU" if given.tiny else torch.cuda.get_device_name()

    def save() -> None:
        given.output.parent.mkdir(parents=True, exist_ok=True)
        given.output.write_text(
            json.dumps({"card": card, "torch": torch.__version__, "rows": found}, indent=1)
        )

    for name, row in chosen.items():
        for contender in every[name].values():
            contender.begin(row.first_rounds(turns) * row.round_steps * row.seeds)
    for name, each in every.items():
        for label, contender in each.items():
            _noting_errors(found[name][label], partial(contender.answer, 1800 if given.tiny else 180))
    for name, row in chosen.items():
        measure(row, every[name], found[name], turns)
        for contender in every[name].values():
            contender.close()
        report(f"{name} on {card}", found[name])
        save()
    if fastest_ppo := [
        own.get("steps_a_second", 0) for n, own in found.get("ppo-65536", {}).items() if n != PEER
    ]:
        print(
            f"\nPPO makes {max(fastest_ppo):,.0f} steps a second. The target on an H100 is {MOST_PPO:,.0f}."
        )
    if "solve" in (given.rows or ["solve"]):
        found["solve"] = {"compile=auto": (solving := {})}
        scoring = "env=pendulum", "vec=gpu", f"device={device}", "eval.every=16000", "eval.episodes=20"
        seeds, goal = (range(1), -2000) if given.tiny else (range(3), -200)
        budget = ["total_steps=20000"] * given.tiny
        solving["seconds"] = _noting_errors(
            solving, lambda: [seconds_to(goal, *scoring, *budget, f"seed={seed}") for seed in seeds]
        )
        print(f"Seconds of training until the preset reaches {goal}: {solving}. The target is under 1.")
        save()
    print(f"The results are in {given.output}.")
    sys.exit(any("error" in own for each in found.values() for own in each.values()))


if __name__ == "__main__":
    main()
