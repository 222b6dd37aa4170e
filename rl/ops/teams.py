"""A team's shared rewards, and the metrics of its episodes."""

from collections.abc import Sequence

from torch import Tensor


def shared_rewards(rewards: Tensor, alive: Tensor, share: float) -> Tensor:
    """Rows of rewards, each moved `share` of the way to the mean of the agents who acted in its step."""
    acted = alive.roll(1, 0)
    means = rewards.where(acted, 0.0).sum(-1, keepdim=True) / acted.sum(-1, keepdim=True).clamp_min(1)
    return rewards.lerp(means, share).where(acted, rewards)


def team_metrics(agents: Sequence[str], returns: Tensor) -> dict[str, Tensor]:
    """Each episode's metrics, from its `returns` [..., agent]. Empty without a team.

    Equality is one less the Gini index (Perolat et al., 2017). It divides by the sum of the returns'
    sizes, so that it stays between 0 and 1 when some are negative.
    """
    if not agents:
        return {}
    gaps = (returns.unsqueeze(-1) - returns.unsqueeze(-2)).abs().sum((-2, -1))
    equality = 1 - gaps / (2 * len(agents) * returns.abs().sum(-1)).clamp_min(1e-12)
    metrics = dict(zip((f"return/{agent}" for agent in agents), returns.unbind(-1), strict=True))
    return metrics | {"collective_return": returns.sum(-1), "equality": equality}
