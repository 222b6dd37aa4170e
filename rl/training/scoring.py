"""Scoring a policy on episodes that are fixed in advance."""

import logging
from collections.abc import Callable, Sequence
from statistics import fmean, pstdev
from typing import NamedTuple

import numpy as np
import torch

from rl.core.agent import Policy
from rl.core.envs import PlayableEnvs
from rl.core.outcomes import Outcome, note_unmarked_failures, totals
from rl.core.rows import Tensors
from rl.core.seeding import Role, derived_seed
from rl.ops.returns import team_metrics
from rl.system.attributes import load_weights
from rl.system.random_streams import global_streams_kept, seed_global_streams

log = logging.getLogger(__name__)

_Episode = tuple[list[float], int, Outcome]  # Each agent's return, the length, and the outcome.


class Episodes(NamedTuple):
    """In the order of their seeds."""

    returns: list[float]
    lengths: list[int]
    means: dict[str, float]  # A team's further metrics, and the outcomes.

    def metrics(self, prefix: str) -> dict[str, float]:
        named = {
            "return": fmean(self.returns),
            "return_std": pstdev(self.returns),
            "length": fmean(self.lengths),
        }
        return {f"{prefix}/{name}": value for name, value in (named | self.means).items()}


class Scorer:
    """Plays one whole episode from each seed, with deterministic actions unless it is `stochastic`.

    Taking the first N episodes to finish, as is common, would favour short ones.
    """

    def __init__(
        self,
        make_envs: Callable[[], PlayableEnvs],
        policy: Policy,
        seeds: list[int],
        max_steps: int,
        outcome_keys: Sequence[str] = (),
        stochastic: bool = False,
    ) -> None:
        self._outcome_keys, self._stochastic = outcome_keys, stochastic
        self._make_envs, self.policy, self.seeds, self.max_steps = make_envs, policy, seeds, max_steps
        self.envs: PlayableEnvs | None = None
        self._warned = False

    @torch.no_grad()
    @global_streams_kept()
    def episodes(self, weights: Tensors, stopped: Callable[[], bool] = bool) -> Episodes | None:
        """None if `stopped()` came first."""
        load_weights(self.policy, weights)
        self.envs = envs = self.envs or self._make_envs()
        envs.outcome_keys = self._outcome_keys
        seed_global_streams(self.seeds[0])  # For a policy that draws from them.
        if stopped():
            return None
        results: dict[int, _Episode] = {}
        while waiting := [i for i in range(len(self.seeds)) if i not in results][: envs.spec.num_envs]:
            seeds = [self.seeds[waiting[i % len(waiting)]] for i in range(envs.spec.num_envs)]
            played = zip(waiting, self._play(envs, seeds, stopped), strict=False)
            if stopped():
                return None
            results |= {episode: result for episode, result in played if result is not None}
        returns, lengths, outcomes = zip(
            *(results[episode] for episode in range(len(self.seeds))), strict=True
        )
        by_agent = torch.tensor(returns, dtype=torch.float64)
        team = {name: each.mean().item() for name, each in team_metrics(envs.spec.agents, by_agent).items()}
        found = totals(outcomes)
        note_unmarked_failures(found, len(outcomes))
        means = {name: total / count for name, (total, count) in found.items()}
        return Episodes(by_agent.mean(1).tolist(), list(lengths), team | means)

    def _play(
        self, envs: PlayableEnvs, seeds: list[int], stopped: Callable[[], bool]
    ) -> list[_Episode | None]:
        """Each sub-env's first episode; None where a restart of its process lost it."""
        step = envs.reset(seeds)
        carry = self.policy.initial_carry(tuple(step["first"].shape))
        outcomes: list[Outcome] = [{}] * len(seeds)
        returns, lengths = np.zeros(step["rewards"].shape), np.zeros(len(seeds), int)
        playing, lost = np.ones(len(seeds), bool), np.zeros(len(seeds), bool)
        # One for each episode, so that the number of envs changes nothing.
        noise_seeds = [derived_seed(seed, Role.EVAL_NOISE) for seed in seeds if self._stochastic]
        generators = [torch.Generator().manual_seed(seed) for seed in noise_seeds]
        for _ in range(self.max_steps):
            noises = [self.policy.noise((1, envs.spec.num_agents), own) for own in generators]
            _, env_actions, carry = self.policy.advance(step, carry, torch.cat(noises) if noises else None)
            step = envs.step(env_actions)
            ended = (step["terminated"].numpy() | step["truncated"].numpy()).all(-1)
            for index, outcome in envs.outcomes.items():
                outcomes[index] = outcome if playing[index] else outcomes[index]
            returns += step["rewards"].numpy() * playing[:, None]
            lengths += playing
            lost |= playing & step["first"].numpy()[:, 0] & ~ended
            playing &= ~ended & ~lost
            if not playing.any() or stopped():
                break
        else:
            for index, outcome in envs.outcomes_so_far(playing).items():
                outcomes[index] = outcome
            if not self._warned:
                log.warning("An evaluation episode was cut off at eval.max_steps=%d.", self.max_steps)
            self._warned = True
        results = zip(returns.tolist(), lengths.tolist(), outcomes, strict=True)
        return [None if gone else result for gone, result in zip(lost, results, strict=True)]

    def close(self) -> None:
        if self.envs is not None:
            self.envs.close()
