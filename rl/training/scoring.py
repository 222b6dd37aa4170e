"""Scoring a policy on episodes that are fixed in advance."""

from collections.abc import Callable, Sequence
from statistics import fmean, pstdev
from typing import NamedTuple

import numpy as np
import torch

from rl.core.agent import Policy
from rl.core.envs import PlayableEnvs
from rl.core.errors import warn_once
from rl.core.outcomes import CUT_EPISODES, RATES, Outcome, totals
from rl.core.rows import Tensors
from rl.core.seeding import Role, derived_seed
from rl.core.settings import ENDLESS_STEPS
from rl.ops.teams import team_metrics
from rl.state.attributes import load_weights
from rl.state.random_streams import global_streams_kept, seed_global_streams

_LOOK_AHEAD = 50_000  # An env that declares no time limit gets this many steps to truncate an episode.


class _Episode(NamedTuple):
    returns: list[float]  # By agent.
    length: int
    outcome: Outcome
    cut: bool


class Episodes(NamedTuple):
    """The results of an evaluation's episodes, in the order of their seeds."""

    returns: list[float]
    lengths: list[int]
    means: dict[str, float]  # A team's further metrics, and the outcomes.
    cut: int = 0  # How many episodes were cut off before their end.

    def metrics(self, prefix: str) -> dict[str, float]:
        named = {
            "return": fmean(self.returns),
            "return_std": pstdev(self.returns),
            "length": fmean(self.lengths),
            CUT_EPISODES: self.cut,
        }
        return {f"{prefix}/{name}": value for name, value in (named | self.means).items()}


class Scorer:
    """Plays one whole episode from each seed, with deterministic actions unless it is `stochastic`.

    Taking the first N episodes to finish, as is common, would favour short ones. Without `max_steps`, only
    an env that has no time limit is cut off.
    """

    def __init__(
        self,
        make_envs: Callable[[], PlayableEnvs],
        policy: Policy,
        seeds: list[int],
        max_steps: int | None,
        outcome_keys: Sequence[str] = (),
        stochastic: bool = False,
    ) -> None:
        self._outcome_keys, self._stochastic = outcome_keys, stochastic
        self._make_envs, self.policy, self.seeds, self._max_steps = make_envs, policy, seeds, max_steps
        self.envs: PlayableEnvs | None = None
        self.longest = max_steps or ENDLESS_STEPS  # No episode so far was allowed more steps.
        self._is_endless = False

    @torch.no_grad()
    @global_streams_kept()
    def episodes(self, weights: Tensors, stopped: Callable[[], bool] = bool) -> Episodes | None:
        """Returns None if `stopped()` turns true first."""
        load_weights(self.policy, weights)
        self.envs = envs = self.envs or self._make_envs()
        envs.outcome_keys = self._outcome_keys
        seed_global_streams(self.seeds[0])  # The policy may draw from the global streams.
        if stopped():
            return None
        results: dict[int, _Episode] = {}
        while waiting := [i for i in range(len(self.seeds)) if i not in results][: envs.spec.num_envs]:
            seeds = [self.seeds[waiting[i % len(waiting)]] for i in range(envs.spec.num_envs)]
            played = zip(waiting, self._play(envs, seeds, stopped), strict=False)
            if stopped():
                return None
            results |= {episode: result for episode, result in played if result is not None}
        returns, lengths, outcomes, cut = zip(*map(results.get, range(len(self.seeds))), strict=True)
        self.longest = max(self.longest, *lengths)
        if any(cut) and self._max_steps is None:
            warn_once(
                f"The env shows no time limit, so evaluation cuts episodes off at {max(lengths):,} steps. "
                "For another length, set eval.max_steps."
            )
        by_agent = torch.tensor(returns, dtype=torch.float64)
        team = {name: each.mean().item() for name, each in team_metrics(envs.spec.agents, by_agent).items()}
        found = totals(outcomes)
        means = {name: total / count for name, (total, count) in found.items()}
        if found.keys() & RATES:  # An episode without the flag has failed.
            means |= {name: found.get(name, (0.0, 0))[0] / len(outcomes) for name in RATES}
        return Episodes(by_agent.mean(1).tolist(), list(lengths), team | means, sum(cut))

    def noise(self, seed: int) -> torch.Generator | None:
        """Each episode has a generator, so that the scores do not depend on the number of envs."""
        return (
            torch.Generator().manual_seed(derived_seed(seed, Role.EVAL_NOISE)) if self._stochastic else None
        )

    def _play(
        self, envs: PlayableEnvs, seeds: list[int], stopped: Callable[[], bool]
    ) -> list[_Episode | None]:
        """Plays one episode in each sub-env. Gives None for a sub-env whose process was restarted."""
        step = envs.reset(seeds)
        carry = self.policy.initial_carry(tuple(step["first"].shape))
        outcomes: dict[int, Outcome] = {}
        returns, lengths = np.zeros(step["rewards"].shape), np.zeros(len(seeds), int)
        playing, lost = np.ones(len(seeds), bool), np.zeros(len(seeds), bool)
        generators = [generator for generator in map(self.noise, seeds) if generator is not None]

        def so_far() -> list[_Episode | None]:
            every = outcomes | envs.outcomes_so_far(playing)
            return [
                None if lost[i] else _Episode(by_agent, int(lengths[i]), every.get(i, {}), bool(playing[i]))
                for i, by_agent in enumerate(returns.tolist())
            ]

        stated = getattr(envs, "time_limit", None)
        most = self._max_steps or (ENDLESS_STEPS if self._is_endless else max(stated or 0, _LOOK_AHEAD))
        if_endless = (
            None  # The episodes cut at ENDLESS_STEPS: the result, unless the env later truncates one.
        )
        for count in range(1, most + 1):
            noises = [self.policy.noise((1, envs.spec.num_agents), each) for each in generators]
            _, env_actions, carry = self.policy.advance(step, carry, torch.cat(noises) if noises else None)
            step = envs.step(env_actions)
            ended = (step["terminated"].numpy() | step["truncated"].numpy()).all(-1)
            for index, outcome in envs.outcomes.items():
                if playing[index]:
                    outcomes[index] = outcome
            if if_endless and (playing & ended & step["truncated"].numpy().any(-1)).any():
                if_endless = None
            returns += step["rewards"].numpy() * playing[:, None]
            lengths += playing
            lost |= playing & step["first"].numpy()[:, 0] & ~ended
            playing &= ~ended & ~lost
            if not playing.any() or stopped():
                break
            if count == ENDLESS_STEPS and not (self._max_steps or stated):
                if_endless = so_far()
        else:
            self._is_endless = if_endless is not None
        return if_endless or so_far()

    def close(self) -> None:
        if self.envs is not None:
            self.envs.close()
