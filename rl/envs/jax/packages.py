"""One message, with the fix, for a JAX package that is missing or does not fit the others."""

import contextlib
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement

from rl.core.errors import ConfigError, missing_extra, needs_extra

# What each extra installs, as in pyproject.toml, and the packages whose versions must suit these.
NEEDS = {
    "jax": ("jax>=0.10", "jaxlib"),
    "playground": ("jax>=0.10", "playground>=0.2,<0.3", "jaxlib", "flax", "mujoco", "mujoco-mjx"),
    "craftax": ("jax>=0.10", "craftax>=1.6,<2", "jaxlib", "flax"),
}


@contextlib.contextmanager
def importing(what: str, extra: str) -> Iterator[None]:
    """Wrap it around the imports of an extra's packages. pip only warns when it installs a clash."""
    ours = [Requirement(need) for need in NEEDS[extra]]
    try:
        found = {need.name: metadata.version(need.name) for need in ours}
    except metadata.PackageNotFoundError:
        raise missing_extra(what, extra) from None
    fix = (
        f"In the Manyfold checkout, best in a new environment: pip install -c constraints.txt -e '.[{extra}]'"
    )
    needs = [(what, need) for need in ours]
    for name, version in found.items():
        needs += [(f"{name} {version}", Requirement(need)) for need in metadata.requires(name) or ()]
    for owner, need in needs:
        applies = need.name in found and (need.marker is None or need.marker.evaluate({"extra": ""}))
        if applies and not need.specifier.contains(found[need.name], prereleases=True):
            raise ConfigError(
                f"{owner} needs {need.name}{need.specifier}, and {found[need.name]} is installed. {fix}"
            )
    try:
        with needs_extra(what, extra):
            yield
    except (ImportError, AttributeError, RuntimeError) as error:  # A clash that no package declares.
        versions = ", ".join(f"{name} {version}" for name, version in found.items())
        raise ConfigError(f"{what} cannot import its packages ({versions}): {error}. {fix}") from error
