"""Score a run's saved policy on new episodes, and optionally record one."""

import argparse
import dataclasses
import json
from pathlib import Path

import numpy as np

import rl
from rl.config.errors import plain_errors
from rl.config.limits import MOST, refuse_past
from rl.config.overrides import env_changes
from rl.core import checks
from rl.core.errors import ConfigError
from rl.core.numbers import margin, shown
from rl.core.outcomes import CUT_EPISODES, RATES
from rl.core.seeding import Role, derived_seeds
from rl.core.settings import Settings
from rl.runs.folder import read_summary
from rl.runs.past_run import PastRun
from rl.runs.policy_arguments import policy_parser
from rl.system.display import draw_offscreen


def _evaluate(options: argparse.Namespace) -> None:
    past, changes = PastRun(options.run_dir), env_changes(options.overrides)
    video = None if options.video is None else Path(options.video or past.path / "episode.mp4").resolve()
    if video and (video.suffix not in (".mp4", ".gif") or not video.parent.is_dir()):
        raise ConfigError(f"--video must be an .mp4 or .gif file in a folder that exists, not {video}.")
    if video:
        draw_offscreen()
    episodes = checks.whole("--episodes", options.episodes, least=2)
    refuse_past("--episodes", episodes, MOST["eval.episodes"])
    seeds = derived_seeds(checks.whole("--seed", options.seed, least=0), Role.TEST_ENV, range(episodes))

    import torch

    from rl.config.envs import EnvRecipes
    from rl.runs.video import record, try_drawing
    from rl.training.scoring import Scorer

    torch.set_num_threads(1)
    past.enter()
    config, policy = past.config(), rl.load_policy(past.path, options.policy)
    settings = Settings.of(config)
    settings = dataclasses.replace(
        settings, eval=dataclasses.replace(settings.eval, episodes=episodes, envs={})
    )
    envs = EnvRecipes(config, settings, stored=True, links=past.record["links"])
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if changes:
        envs = envs.changed(changes, "env")
        envs.refuse_misfit(policy.spec, device, "The changed env")
    elif settings.offline:  # Without evaluation, the run never built its env.
        envs.refuse_misfit(policy.spec, device, "The run's env")
    if video:
        try_drawing(envs.for_video())
    scorer = Scorer(
        envs.for_evaluation(device, seed=seeds[0]),
        policy.module,
        seeds,
        settings.eval.max_steps,
        settings.outcome_keys,
        settings.eval.stochastic,
    )
    try:
        returns, _, means, cut = scorer.episodes(policy.module.state_dict()) or ([], [], {}, 0)
    finally:
        scorer.close()
    same_task = changes.keys() <= {"kwargs"}
    if same_task and any(f"eval/{name}" in read_summary(past.path) for name in RATES):
        means = dict.fromkeys(RATES, 0.0) | means
    mean, half = float(np.mean(returns)), float(margin(returns))
    low, high = mean - half, mean + half
    if options.json:
        result = {"env_steps": policy.env_steps, "mean": mean, "low": low, "high": high, "returns": returns}
        print(json.dumps(result | means | {CUT_EPISODES: cut}))
    else:
        sampled = ", with sampled actions" if settings.eval.stochastic else ""
        print(
            f"Mean return {shown(mean)}, 95% confidence interval {shown(low)} to {shown(high)} "
            f"({episodes} episodes; the policy at env step {policy.env_steps:,}{sampled})"
        )
        for name, value in means.items():
            print(f"  {name}: {shown(value)}")
        if cut:
            print(f"  {cut} of the episodes had not ended, and were cut off")
    if video:
        record(envs.single, policy, seeds[0], scorer.longest, video, noise=scorer.noise(seeds[0]))
        if not options.json:
            print(f"Video of the first episode: {video}")


def main() -> None:
    parser = policy_parser("rl.evaluate", __doc__)
    parser.add_argument("overrides", nargs="*", metavar="env.KEY=VALUE", help="score it on a changed env")
    parser.add_argument("--episodes", type=int, default=100, help="default: 100")
    parser.add_argument("--seed", type=int, default=0, help="picks the episodes; default: 0")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every return")
    parser.add_argument(
        "--video", nargs="?", const="", metavar="FILE", help=".mp4 or .gif; default: RUN_DIR/episode.mp4"
    )
    with plain_errors():
        _evaluate(parser.parse_intermixed_args())


if __name__ == "__main__":
    main()
