"""Putting the config's `dataset` to use: checking that it suits the run, and loading it into a buffer."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch

from rl.agents.actor_policy import ActorPolicy
from rl.agents.off_policy import ReplayAgent
from rl.buffers.memory import slot_bytes
from rl.buffers.mixed import MixedBuffer
from rl.config.envs import EnvRecipes
from rl.config.nodes import Config, inherited_parameters, unwrapped
from rl.config.secrets import scrubbed_config
from rl.core.agent import Agent, Buffer, Policy, Progress
from rl.core.envs import info_shapes
from rl.core.layout import difference
from rl.core.rows import Tensors
from rl.core.seeding import Role, derived_seed
from rl.core.settings import Settings
from rl.core.spec import EnvSpec
from rl.datasets.episodes import DatasetRows
from rl.datasets.files import Dataset
from rl.datasets.origin import RECORDED_BY, Origin
from rl.nets.normalizers import ReturnScale
from rl.nets.preprocessor import Preprocessor
from rl.state.random_streams import global_streams_kept
from rl.system import ranks
from rl.system.resources import usable_memory

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 257
_ANYWAY = "To learn from it anyway, set dataset_strict=false."


class RunData:
    """The run's dataset. `config` is the one that the run saves, with names in place of objects."""

    def __init__(self, config: Config, settings: Settings, env: EnvRecipes) -> None:
        assert settings.dataset is not None
        self._config, self._settings, self._env = config, settings, env
        self._dataset = Dataset(settings.dataset)
        self._has_env = settings.dataset_share is not None or settings.eval.episodes > 0
        self.sample: Tensors = {}  # Some rows, with no transition between them. `buffer` fills it.
        self._sha256 = ""  # Of the rows that `buffer` has read.

    def spec(self, device: torch.device) -> EnvSpec:
        """For a run with no training envs: the evaluation env's spec, and without one the dataset's."""
        if self._has_env:
            return _as_one_env(self._env.evaluation_spec(device, "env"))
        spec = EnvSpec(self._dataset.observation_space, self._dataset.action_space)
        _ = spec.observation_fields  # Refuses a space of no fixed size.
        return spec

    def refuse_misfit(self, spec: EnvSpec) -> None:
        dataset, strict = self._dataset, self._settings.dataset_strict
        if spec.team:
            raise dataset.error("holds one agent's steps, as all Minari datasets do, and the env is a team.")
        for name in ("observation_space", "action_space"):
            theirs, ours = getattr(dataset, name), getattr(spec, name)
            if found := difference(theirs, ours, box_bounds=name == "action_space"):
                raise dataset.error(
                    f"has another {name} than the env: {found}. Give the env and the wrappers that it was "
                    f"recorded with{self._named_env()}."
                )
        if strict and self._has_env:
            found = difference(dataset.observation_space, spec.observation_space)
            if found := (found and f"has other observations than the env: {found}") or self._other_origin():
                raise dataset.error(
                    f"{found}. Give the env and wrappers that it was recorded with. {_ANYWAY}"
                )

    def _named_env(self) -> str:
        name = self._dataset.env_spec.get("id")
        return f" ({name})" if name else ""

    def _other_origin(self) -> str | None:
        """None too if the dataset does not say where it came from."""
        if recorded := self._dataset.metadata.get(RECORDED_BY):
            return Origin.of_config(recorded).difference(Origin.of_config(scrubbed_config(self._config)))
        if not (theirs := self._dataset.env_spec):
            return None
        ours = Origin.of_config(self._config)
        if self._env.has_single:  # A factory may add wrappers that the config does not show.
            with global_streams_kept(), contextlib.closing(self._env.single_for_training()) as env:
                if (spec := env.spec) is None:
                    return None
            ours = Origin.of_env_spec(spec.id, [vars(each) for each in spec.additional_wrappers])
        elif "id" not in self._config["env"]:
            return None
        return Origin.of_env_spec(theirs["id"], theirs.get("additional_wrappers", [])).difference(ours)

    def buffer(
        self,
        make: Callable[..., Buffer],
        agent: Agent,
        spec: EnvSpec,
        device: torch.device,
        seed: int,
        is_new: bool,
    ) -> MixedBuffer:
        """`make` is the configured buffer's class. In a new run, the data sets the agent's normalisers."""
        dataset, settings, needs = self._dataset, self._settings, agent.needs
        if not isinstance(agent, ReplayAgent):
            raise dataset.error(f"needs a replay agent, such as sac, and {type(agent).__name__} is none.")
        share = 1 if settings.dataset_share is None else settings.dataset_share
        if not (count := round(share * needs.batch_size)) or (count == needs.batch_size and share < 1):
            raise dataset.error(
                f"at dataset_share={share} would fill {'all' if count else 'none'} of a batch of "
                f"{needs.batch_size}. Change the share, or raise agent.batch_size."
            )
        if settings.dataset_share is None:
            agent.replay.one_update_a_step()
        one_env, data_needs = _as_one_env(spec), needs._replace(batch_size=count, rollout_steps=1)
        rows = max(dataset.steps + dataset.episodes, count, needs.burn_in + needs.window + needs.n_step + 1)
        if (size := rows * slot_bytes(one_env, needs)) > (free := usable_memory()):
            raise dataset.error(
                f"has {dataset.steps:,} steps, which take {size / 2**30:,.1f} GiB, but only "
                f"{free / 2**30:.1f} GiB of memory is free. Use a part of it, or a larger machine."
            )
        if "capacity" not in inherited_parameters(unwrapped(make)):
            raise dataset.error("needs a buffer of its own size. Give your buffer's class a capacity.")
        own_seed = derived_seed(settings.seed, Role.DATASET, ranks.rank())
        data = make(spec=one_env, needs=data_needs, device=device, seed=own_seed, capacity=rows)
        self._load(data, agent, one_env, device, self._observers(agent) if is_new else [])
        rest = needs._replace(batch_size=needs.batch_size - count)
        online = make(spec=spec, needs=rest, device=device, seed=seed) if share < 1 else None
        return MixedBuffer(data, online, count)

    def _observers(self, agent: ReplayAgent) -> list[Any]:
        """A warm start's weights assume the normalisers that came with them. A new critic's did not come."""
        if not self._config["init_from"]:
            return [agent]
        return [m for m in agent.modules() if isinstance(m, (Preprocessor, ReturnScale)) and m.is_blank]

    @torch.no_grad()
    def _load(
        self, data: Buffer, agent: ReplayAgent, spec: EnvSpec, device: torch.device, observers: list[Any]
    ) -> None:
        dataset, settings = self._dataset, self._settings
        infos = info_shapes([*info_shapes(agent.info_keys).items(), *getattr(data, "info_keys", ())])
        rounds = DatasetRows(dataset, spec, infos, settings.dataset_strict)
        before = None  # The action that led to a round's first row.
        for rows in rounds:
            env_actions = None if self.sample else rounds.scaler(rows["actions"])
            rows = _as_collected(
                {name: field.to(device) for name, field in rows.items()}, agent.policy, before
            )
            before = rows["actions"][-2:-1]
            if settings.clip_rewards:
                rows["rewards"] = rows["rewards"].sign()
            if env_actions is not None:
                self._refuse_other_units(agent.policy, rows["actions"], env_actions)
                self.sample |= _unconnected(rows)
            data.add(rows, Progress(int((~rows["first"][1:]).sum()), 0.0, 0.0))
            for observer in observers:
                observer.observe(getattr(data, "as_sampled", rows))
        self._sha256 = rounds.sha256.hexdigest()
        log.info("Dataset: %s steps in %s episodes.", f"{dataset.steps:,}", f"{dataset.episodes:,}")

    def _refuse_other_units(self, policy: Policy, actions: torch.Tensor, wanted: torch.Tensor) -> None:
        found = policy.env_actions(actions).cpu().double()
        if found.shape != wanted.shape or not torch.allclose(found, wanted.double(), 1e-4, 1e-4):
            raise self._dataset.error(
                f"gives actions in the usual units, where -1 and 1 are a Box's bounds, and the env_actions "
                f"of {type(policy).__name__} reads them otherwise. Make it use rl.nets.actions.BoxScaler."
            )

    def identity(self, saved: dict[str, Any] | None) -> dict[str, Any]:
        """What was read. A checkpoint holds none of its rows, so a resume from `saved` needs the same."""
        dataset, before = self._dataset, saved and saved["blueprint"]["dataset"]
        if before and before["sha256"] != self._sha256:
            raise dataset.error(
                f"has changed since this run read its {before['steps']:,} steps. Put that dataset back, or "
                "start a new run, with init_from if it is to keep the networks."
            )
        counts = {"episodes": dataset.episodes, "steps": dataset.steps}
        return {
            "path": str(dataset.path),
            "sha256": self._sha256,
            **counts,
            "offline": self._settings.offline,
        }


def _as_one_env(spec: EnvSpec) -> EnvSpec:
    return dataclasses.replace(spec, num_envs=1, staggered=False, finals=False)


def _as_collected(rows: Tensors, policy: Policy, before: torch.Tensor | None) -> Tensors:
    """Adds the fields that the policy gives its own rows. Its memory is empty, until a window's burn-in."""
    carry = policy.initial_carry((len(rows["first"]), 1))
    if "action" in carry and isinstance(policy, ActorPolicy):  # Its memory reads this at every step.
        actions = torch.cat([rows["actions"][:1] if before is None else before, rows["actions"][:-1]])
        carry["action"] = policy.coded(actions[:, 0]).where(~rows["first"], 0.0)
    rows = rows | {f"carry.{name}": state.unsqueeze(1) for name, state in carry.items()}
    return rows | policy.annotations(rows)


def _unconnected(rows: Tensors) -> Tensors:
    """Some of the rows, each marked as an episode's first."""
    some = {name: field[:: 1 + len(field) // _SAMPLE_ROWS].clone() for name, field in rows.items()}
    no = torch.zeros_like(some["first"])
    return some | {"first": ~no, "terminated": no, "truncated": no}
