"""Telling Manyfold's own `nn.Module` classes from a user's."""

# The files are listed by name, because users save their own agents and networks in the same packages.
_FILES = {
    "agents": "a2c assessment bounded_policy critic crossq discrete_sac distributional dqn droq epochs "
    "epsilon_greedy maddpg off_policy on_policy ppo pqn qmix qrdqn rainbow sac separate td3 td7 tqc "
    "update_schedule vdn",
    "nets": "actions cnn embeddings factory layers memory mlp normalizers preprocessor recurrent residual "
    "target teams",
    "accel": "optimizer",
    "ops": "schedules",
    "core": "agent changes",
}
_SHIPPED = frozenset(f"rl.{package}.{name}" for package, names in _FILES.items() for name in names.split())


def is_shipped(kind: type) -> bool:
    return kind.__module__ in _SHIPPED
