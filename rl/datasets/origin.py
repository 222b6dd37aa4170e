"""Which env and wrappers made a dataset, and whether they are the run's.

Equal spaces do not show that: HalfCheetah has Walker2d's, and a wrapper may rescale values within a space.
"""

import json
import re
from typing import Any, NamedTuple

RECORDED_BY = "manyfold"  # The key, in a dataset's metadata, of what `rl.record` knew.
# These change no observation, action or reward of a step that lies within the spaces.
_PASSIVE = (
    *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "ClipAction", "DataCollector"),
    *("RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering"),
)


class Origin(NamedTuple):
    env: str  # Without a version or keys, so that data may come from a variant of the env.
    wrappers: list[tuple[str, dict[str, Any] | None]]  # Each class's name, and its keys if they are known.

    @classmethod
    def of_config(cls, config: dict[str, Any]) -> "Origin":
        env = config["env"]
        names = (*map(env.get, ("id", "task", "game")), _class_of(env), _class_of(env.get("batched") or {}))
        nodes = (*config["wrappers"].values(), *config.get("train_wrappers", {}).values())
        wrappers = [(_class_of(node), {k: v for k, v in node.items() if k[0] != "_"}) for node in nodes]
        return cls._plain(next(filter(None, names), ""), wrappers)

    @classmethod
    def of_env_spec(cls, id: str, wrappers: list[dict[str, Any]]) -> "Origin":
        """From the fields of a Gymnasium `EnvSpec`. Manyfold's own wrappers show in the spaces."""
        theirs = (each for each in wrappers if not each["entry_point"].startswith("rl.envs.wrappers:"))
        return cls._plain(id, [(each["name"], each["kwargs"]) for each in theirs])

    @classmethod
    def _plain(cls, env: Any, wrappers: list[tuple[str, Any]]) -> "Origin":
        plain = json.loads(json.dumps(wrappers, default=str))
        name = re.sub(r"-v\d+$", "", str(env).rpartition(":")[2])
        return cls(name, [(kind, keys) for kind, keys in plain if kind not in _PASSIVE])

    def difference(self, run: "Origin") -> str | None:
        """Completes a sentence that starts with the dataset's name."""
        if self.env != run.env:
            return f"comes from {self.env}, and the env is {run.env}"
        if [name for name, _ in self.wrappers] != [name for name, _ in run.wrappers]:
            return f"was recorded with {self._listed()}, and the env has {run._listed()}"
        for (name, theirs), (_, ours) in zip(self.wrappers, run.wrappers, strict=True):
            if theirs is not None and ours is not None and theirs != ours:
                return f"was recorded with the keys {theirs} of the wrapper {name}, and the env has {ours}"
        return None

    def _listed(self) -> str:
        names = ", ".join(name for name, _ in self.wrappers)
        return f"the wrappers {names}" if names else "no wrappers"


def _class_of(node: dict[str, Any]) -> str:
    """Without its module, which depends on how a script was started."""
    return str(node.get("_target_", "")).rpartition(".")[2]
