"""`hydra/launcher=batched`: a sweep's jobs train together, as the members of batches in this process."""

import contextlib
import functools
import gc
import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import env_override, run_job, setup_globals
from omegaconf import OmegaConf, open_dict

from rl.config.keys import is_under, key_of
from rl.config.nodes import CHOICES, SAVED_RUN, leaves
from rl.config.overrides import unescaped
from rl.config.secrets import scrubbed_text
from rl.core import checks
from rl.core.errors import ConfigError
from rl.runs.past_run import PastRun
from rl.study.batch_plan import BatchPlan, Planned, groups
from rl.study.sweep import returned
from rl.system.batch import Batch, Member
from rl.system.resources import simulators_built
from rl.system.signals import Interrupted, StopRequest
from rl.system.sweep_stop import in_sweep

log = logging.getLogger(__name__)


class BatchedLauncher:
    def __init__(self, context: Any, task: Any, config: Any, size: Any) -> None:
        self._context, self._task, self._config = context, task, config
        self._size = None if size is None else checks.whole("hydra.launcher.size", size)
        self._folder = Path(config.hydra.sweep.dir).resolve()
        self._loaded = frozenset(sys.modules)
        self._has_simulators = False

    def launch(self, overrides: Sequence[Sequence[str]]) -> list[Any]:
        """Each job's summary, or what ended it. `Sweep` gives a job's subfolder as its last override."""
        setup_globals()
        if not all(job and key_of(job[-1]) == "hydra.sweep.subdir" for job in overrides):
            raise ConfigError("hydra/launcher=batched needs hydra/sweeper=grid (the default) or optuna.")
        parser = OverridesParser.create()
        jobs = {str(parser.parse_override(job[-1]).value()): list(job) for job in overrides}
        self._jobs, self._results = jobs, dict[str, Any]()
        self._plan = BatchPlan(self._folder)
        variant = functools.cache(self._variant)
        configs = {
            name: variant(tuple(o for o in job if key_of(o) not in ("seed", "hydra.sweep.subdir")))
            for name, job in jobs.items()
        }
        planned = [each for group in groups(configs) for each in self._plan.split(group, self._size)]
        with contextlib.closing(StopRequest()) as stop, in_sweep(self._folder, stop):
            while planned and not stop.requested():
                batch = planned.pop(0)
                self._train(batch, configs[batch.jobs[0]], stop)
                if rest := [name for name in batch.jobs if name not in self._results]:
                    planned.insert(0, batch._replace(jobs=rest))
                gc.collect()  # A run's parts form cycles, and the collector does not notice their size.
        return [self._results.get(name, Interrupted()) for name in jobs]

    def _composed(self, overrides: Sequence[str]) -> Any:
        return self._context.config_loader.load_sweep_config(self._config, list(overrides))

    def _variant(self, overrides: Sequence[str]) -> dict[str, Any]:
        config: Any = OmegaConf.to_container(self._composed(overrides))
        job = config.pop("hydra")["job"]
        if "${hydra" in str(job["env_set"]):
            raise ConfigError("A batch's jobs share one process, so hydra.job.env_set cannot differ by job.")
        if folder := next(filter(None, map(config.get, SAVED_RUN)), None):  # That run's config applies.
            typed = {*map(key_of, overrides)} - {*SAVED_RUN, *CHOICES}
            changes = {key: value for key, value in leaves(config).items() if is_under(key, typed)}
            with contextlib.suppress(ConfigError):  # The job reports a bad folder.
                config = leaves(PastRun(folder).saved()) | changes
        return dict(config, environment={name: str(value) for name, value in job["env_set"].items()})

    def _job(self, name: str) -> Any:
        config = self._composed(self._jobs[name])
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = list(self._jobs).index(name)
        return run_job(self._task, config, "hydra.sweep.dir", "hydra.sweep.subdir", self._context)

    def _train(self, planned: Planned, config: dict[str, Any], stop: StopRequest) -> None:
        from rl.study.batch_room import Room  # These import torch.
        from rl.study.member_state import MemberState

        batch, names = Batch(stop), dict[Member, str]()
        words = set(re.findall(r"[\w.]+", str(config)))
        foreign = self._loaded - words - {word.rpartition(".")[0] for word in words}

        def on_end(member: Member) -> None:
            self._results[names[member]] = end = returned(member.result)
            if isinstance(end, BaseException) and not isinstance(end, Interrupted):
                log.info("Job %s has failed: %s", names[member], scrubbed_text(str(end).partition("\n")[0]))

        with batch.cleanup, env_override(config["environment"]):
            room, limit, simulators = Room(batch), None, len(simulators_built)
            for place, name in enumerate(planned.jobs[: self._size]):
                slot = planned.slots.index(name) if planned.slots else place
                member = batch.start(slot, functools.partial(self._job, name), MemberState(stop, foreign))
                names[member] = name
                if member.awaited is None:
                    on_end(member)
                self._has_simulators |= len(simulators_built) > simulators
                limit = "a TorchSimulator" if self._has_simulators else room.lacks()
                if limit or stop.requested():
                    break
            if not planned.slots and not stop.requested():
                self._plan.add(list(names.values()))
            if waiting := [name for member, name in names.items() if member.awaited]:
                self._announce(waiting, limit if len(names) < len(planned.jobs) else None)
            batch.run(len(planned.slots or names), on_end)

    def _announce(self, names: list[str], limit: str | None) -> None:
        if limit == "a TorchSimulator":
            log.info("Job %s trains alone, because a process may hold only one TorchSimulator.", names[0])
            return
        jobs = [[o for o in self._jobs[name] if not o.startswith("hydra.")] for name in names]
        shared = set.intersection(*map(set, jobs))
        varied = dict.fromkeys(key_of(o) for job in jobs for o in job if o not in shared)
        everywhere = set.intersection(*map(set, self._jobs.values()))
        about = [unescaped(o) for o in jobs[0] if o in shared - everywhere]
        about += [f"differing in {', '.join(varied)}"] * bool(varied)
        log.info(
            "Training %d job%s as one batch%s.%s",
            len(names),
            "s" * (len(names) > 1),
            scrubbed_text(f": {', '.join(about)}") if about else "",
            f" No more fit in the {limit}." if limit else "",
        )
