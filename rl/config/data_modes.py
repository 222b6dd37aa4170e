"""Whether a run learns from its envs, from a dataset, or from both. It needs no Minari."""

from rl.config.nodes import Config, agent_node, recipe, unwrapped
from rl.core.errors import ConfigError
from rl.core.settings import Settings


def refuse_other_mode(config: Config, settings: Settings) -> None:
    """Refuses an agent or a key that does not suit where the run's experience comes from."""
    kind = unwrapped(recipe(agent_node(config), "agent").target)
    name, made_for_data = getattr(kind, "__name__", "The agent"), getattr(kind, "offline", False)
    offline = settings.offline
    if offline and not made_for_data:
        raise ConfigError(
            f"{name} learns from its own steps. To learn from the dataset alone, use agent=bc, td3_bc or "
            "iql. To mix it into the batches of a replay agent, add dataset_share=0.5."
        )
    if made_for_data and not offline and not kind.goes_online:
        raise ConfigError(
            f"{name} learns from a dataset alone. Give dataset=DIR, and no dataset_share. To fine-tune its "
            "policy, give init_from=RUN_DIR to agent=ppo or agent=iql."
        )
    if made_for_data and config["dataset"] is None and not config["init_from"]:
        raise ConfigError(f"{name} learns from a dataset. Give dataset=DIR; python -m rl.record writes one.")
    for key in ("num_workers", "train_wrappers") if offline else ():
        if config[key]:
            raise ConfigError(f"{key} has no effect, as this run has no training envs. Leave it out.")
