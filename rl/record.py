"""Play a run's saved policy, and write its episodes as a Minari dataset."""

import argparse
import contextlib
import dataclasses
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

import rl
from rl.config.errors import plain_errors
from rl.config.limits import refuse_past
from rl.config.overrides import env_changes
from rl.config.secrets import scrubbed_config
from rl.core import checks
from rl.core.numbers import shown
from rl.core.seeding import Role, derived_seed
from rl.core.settings import Settings
from rl.core.version import __version__
from rl.datasets.origin import RECORDED_BY
from rl.runs.past_run import PastRun
from rl.runs.policy_arguments import policy_parser

_MOST_EPISODES = 10_000_000
_MOST_ENVS = 256  # Of a batched env, whose episodes are all held until the longest has ended.


def _record(options: argparse.Namespace) -> None:
    past, changes = PastRun(options.run_dir), env_changes(options.overrides)
    count, seed = checks.whole("--episodes", options.episodes), checks.whole("--seed", options.seed, least=0)
    refuse_past("--episodes", count, _MOST_EPISODES)
    most = None if options.max_steps is None else checks.whole("--max-steps", options.max_steps)
    output = Path(options.output).expanduser().resolve()

    from rl.datasets.files import refuse_existing, write_dataset

    refuse_existing(output)

    import torch

    from rl.config.envs import EnvRecipes
    from rl.runs.recording import Player

    torch.set_num_threads(1)
    past.enter()
    config, policy = past.config(), rl.load_policy(past.path, options.policy)
    settings = Settings.of(config)
    evaluation = dataclasses.replace(settings.eval, episodes=min(count, _MOST_ENVS), envs={}, process=False)
    config["eval"]["process"] = False  # This process has no other env.
    envs = EnvRecipes(
        config, dataclasses.replace(settings, eval=evaluation), True, links=past.record["links"]
    )
    envs = envs.changed(changes, "env") if changes else envs
    actions = options.actions or ("stochastic" if evaluation.stochastic else "deterministic")
    seeds = (derived_seed(seed, Role.RECORDING, index) for index in range(count))
    origin = {
        "version": __version__,
        "run": {"id": past.record["id"], "name": past.path.name, "env_steps": policy.env_steps},
        "actions": actions,
        "seed": seed,
        **{section: envs.config[section] for section in ("env", "wrappers")},
    }
    agent = str(past.record["choices"].get("agent"))
    metadata = {
        "algorithm_name": "random" if actions == "random" else agent,
        "description": f"{count} episodes of {actions} actions, recorded by Manyfold from {past.path.name}.",
        RECORDED_BY: scrubbed_config(origin),
    }
    returns: list[float] = []
    lengths: list[int] = []

    def counted(episodes: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        pace = 0.1 if sys.stderr.isatty() else 5.0
        for episode in tqdm(episodes, total=count, unit=" episodes", mininterval=pace):
            returns.append(float(episode["rewards"].sum()))
            lengths.append(len(episode["rewards"]))
            yield episode

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the files are removed.
    with Player(envs, policy, actions, most or evaluation.max_steps, options.infos) as player:
        write_dataset(output, player.spaces, player.env_spec, counted(player.episodes(seeds)), metadata)
    print(
        f"Wrote {output}: {len(returns):,} episodes of {actions} actions, {sum(lengths):,} steps, "
        f"mean return {shown(fmean(returns))}"
    )


def main() -> None:
    parser = policy_parser("rl.record", __doc__)
    parser.add_argument("overrides", nargs="*", metavar="env.KEY=VALUE", help="record on a changed env")
    parser.add_argument("--episodes", type=int, required=True, metavar="N")
    parser.add_argument("--output", required=True, metavar="DIR", help="a folder that does not exist yet")
    kinds = parser.add_mutually_exclusive_group()
    for kind, text in (
        ("deterministic", "the policy's best actions; the default, unless the run has eval.stochastic"),
        ("stochastic", "actions sampled as in training"),
        ("random", "uniformly random actions, within any action mask"),
    ):
        kinds.add_argument(f"--{kind}", dest="actions", action="store_const", const=kind, help=text)
    parser.add_argument("--seed", type=int, default=0, help="picks the episodes; default: 0")
    parser.add_argument("--max-steps", type=int, metavar="N", help="cut episodes off; default: as evaluation")
    parser.add_argument("--infos", action="store_true", help="also store the infos that hold numbers")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with plain_errors(), contextlib.chdir(Path.cwd()):
            _record(parser.parse_intermixed_args())
    finally:
        signal.signal(signal.SIGTERM, handler)


if __name__ == "__main__":
    main()
