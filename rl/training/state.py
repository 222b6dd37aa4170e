"""What a checkpoint holds of a run, and putting it back."""

import hashlib
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from rl.core.errors import ConfigError, TrainingError
from rl.core.rows import Tensors
from rl.runs.migrations import migrate_learner
from rl.state.hooks import hooks
from rl.state.random_streams import global_streams, restore_global_streams
from rl.system import distributed, ranks
from rl.training.evaluator import Score

if TYPE_CHECKING:
    from rl.training.run import Run


def weights_sha256(weights: Tensors) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        if isinstance(weights[name], torch.Tensor):
            digest.update(name.encode() + weights[name].cpu().numpy().tobytes())
    return digest.hexdigest()


def non_finite_weights(agent: nn.Module) -> list[str]:
    return [name for name, parameter in agent.named_parameters() if not parameter.isfinite().all()]


def parts(run: "Run", source: dict[str, Any] | None) -> dict[str, Any]:
    """`source` is the state of the envs and their collectors; None if a stuck round has lost it."""
    agent, env_steps = run.agent, run.tracker.env_steps
    if names := non_finite_weights(agent):
        raise TrainingError(f"Training diverged: the weights {names[0]} became non-finite.")
    if ranks.count() > 1:
        own = weights_sha256(agent.policy.state_dict())
        if distributed.all_reduce_max(own != distributed.broadcast(own)):
            raise TrainingError(
                "The ranks' policies have drifted apart. An agent must take its steps with "
                "rl.accel.optimizer.Optimizer, and all ranks need the same kind of processor."
            )
    with_buffer = run.settings.checkpoint.buffer or agent.needs.on_policy or not env_steps
    return {
        "blueprint": run.blueprint | {"env_steps": env_steps},
        "policy": run.weights(),
        "agent": agent.state_dict(),
        "best": run.best_weights,
        "source": source,
        "buffer": run.buffer.state_dict() if with_buffer else None,
        "run": {
            "tally": run.tracker.state_dict(),
            "scored": run.scored,
            "unscored": [tuple(score) for score in run.evaluator.waiting],
            **global_streams(),
            "attributes": run.attributes.changes(and_arrays=True),
            "unsaved": run.attributes.unsaved(),
            "frozen": [name for name, parameter in agent.named_parameters() if not parameter.requires_grad],
            "compile": run.accelerator.histories,
            "callbacks": run.callbacks.state_dict(),
            "stopped_at": run.settings.total_steps if run.callbacks.stopped else None,
            "metrics_size": run.files.metrics_size(),
            "exact": not run.inexact,
            "inexact": run.inexact,
            "origin": run.origin,
            "hooks": hooks(agent, run.buffer),
        },
    }


def load_learner(run: "Run", saved: dict[str, Any]) -> list[str]:
    """All that the envs' restoring and the first round need. Returns the reasons why it is not exact."""
    state, agent = saved["run"], run.agent
    outdated = migrate_learner(saved, agent, run.accelerator.compiles)
    try:
        agent.load_state_dict(saved["agent"])
    except (RuntimeError, KeyError) as error:
        cause = " ".join(str(error).split())[:300]
        raise ConfigError(f"The checkpoint does not fit the agent as its code is now. {cause}") from None
    if saved["buffer"] is not None:
        run.buffer.load_state_dict(saved["buffer"])
    lost = [] if saved["buffer"] is not None else ["the buffer was not saved and starts empty"]
    if saved["source"] is None:
        lost.append("the envs were stuck when the run stopped, and start new episodes")
    for name, before in saved["blueprint"]["numerics"].items():
        if before != (now := run.blueprint["numerics"].get(name, before)):
            lost.append(f"{name} was {before} and is now {now}")
    lost += run.request.changes_since(state["origin"]) + outdated
    missing = run.attributes.load(state["attributes"]) + state["unsaved"]
    lost += [f"the agent's {path} was not restored; keep that in get_extra_state" for path in missing]
    for name, parameter in agent.named_parameters():
        parameter.requires_grad_(name not in state["frozen"])
    run.accelerator.histories = state["compile"]
    run.callbacks.stopped = state["stopped_at"] == run.settings.total_steps
    return lost + run.callbacks.load_state_dict(state["callbacks"])


def load_progress(run: "Run", saved: dict[str, Any]) -> None:
    state = saved["run"]
    run.tracker.load_state_dict(state["tally"] | ({} if saved["source"] else {"running": None}))
    run.scored, run.best_weights = state["scored"], saved["best"]
    run.inexact = state["inexact"]
    run.evaluator.waiting.extend(Score(*score) for score in state["unscored"])
    restore_global_streams(state)
