"""Opening the teachers that an agent names, and checking that they suit its envs."""

import logging
from typing import Any

import torch
from gymnasium import spaces

from rl.agents.teacher import Teacher
from rl.config.nodes import Config
from rl.config.secrets import scrubbed_config
from rl.core.agent import Agent
from rl.core.errors import ConfigError, ManyfoldError
from rl.core.roles import with_only
from rl.core.spec import EnvSpec, compare_spaces
from rl.runs.loading import open_policy
from rl.runs.past_run import PastRun
from rl.runs.saved_policy import weights_sha256

log = logging.getLogger(__name__)


def open_teachers(agent: Agent, spec: EnvSpec, config: Config, device: torch.device) -> None:
    for teacher in (module for module in agent.modules() if isinstance(module, Teacher)):
        if teacher.shape != (spec.num_envs, spec.num_agents):
            raise ConfigError("A teacher acts for the whole team, so it needs agent.share_parameters=true.")
        try:
            wrappers = PastRun(teacher.folder).saved()["wrappers"]
            policy = open_policy(teacher.folder, teacher.which, {})
        except ManyfoldError as error:
            raise ConfigError(f"The teacher {teacher.folder} cannot be opened. {error}") from None
        _refuse_other_wrappers(wrappers, scrubbed_config(config["wrappers"]), teacher.folder)
        keys, seen = policy.spec.actor_keys, policy.spec.observation_space
        if keys is None and isinstance(seen, spaces.Dict) and not spec.team:
            keys = tuple(map(str, seen))  # The student's env may have further entries.
        compare_spaces(policy.spec, with_only(spec, keys), f"With the teacher {teacher.folder}, the env")
        teacher.attach(policy.module.to(device), policy.spec, weights_sha256(policy.module))
        log.info("The teacher is the policy of %s at its env step %d.", teacher.folder, policy.env_steps)


def _refuse_other_wrappers(theirs: Config, ours: Config, folder: str) -> None:
    """A wrapper can change what observations and actions mean, and leave their spaces alike."""
    if list(theirs.values()) != list(ours.values()):
        raise ConfigError(
            f"The teacher {folder} trained with {_described(theirs)}, and this run has {_described(ours)}. "
            "Give the same wrappers, and hide entries from the student with agent.actor_keys."
        )


def _described(wrappers: dict[str, Any]) -> str:
    return " and ".join(f"wrappers.{name}={node}" for name, node in wrappers.items()) or "no wrappers"
