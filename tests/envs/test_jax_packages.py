"""The messages of the JAX envs that need no JAX. The packages are stand-ins."""

import sys
import tomllib
from importlib import metadata

import pytest

from rl.envs.jax.packages import NEEDS
from tests.commands import ROOT, refusal, train

FITTING = {"jax": "0.10.2", "jaxlib": "0.10.2", "flax": "0.12.8", "craftax": "1.6.1", "playground": "0.2.0"}
FITTING |= {"mujoco": "4.2.0", "mujoco-mjx": "4.2.0"}
REQUIRES = {"jax": ["jaxlib<=0.10.2,>=0.10.1", 'jaxlib==0.1; extra == "ci"'], "mujoco-mjx": ["mujoco>=4.2"]}


@pytest.fixture
def refused(monkeypatch, tmp_path):
    def with_packages(env, versions, code="import a_dependency_that_is_missing"):
        def version(name):
            if name not in versions:
                raise metadata.PackageNotFoundError(name)
            return versions[name]

        monkeypatch.setattr("rl.envs.jax.packages.metadata", type(sys)("metadata"))
        members = {"version": version, "requires": REQUIRES.get}
        vars(sys.modules["rl.envs.jax.packages"].metadata).update(vars(metadata) | members)
        (tmp_path / "jax.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "jax", raising=False)
        return refusal(train, "run", f"env={env}", "vec=gpu")

    return with_packages


@pytest.mark.parametrize(("env", "versions"), [("playground", {}), ("craftax", FITTING)])
def test_a_missing_extra_is_named(refused, env, versions):
    fix = f"In the Manyfold checkout: pip install -e '.[{env}]'"
    assert refused(env, versions).endswith(f"env={env} needs the {env} extra. {fix}")


@pytest.mark.parametrize(
    ("env", "changes", "cause"),
    [
        ("craftax", {"craftax": "1.4.5"}, "env=craftax needs craftax<2,>=1.6, and 1.4.5 is installed"),
        ("craftax", {"jaxlib": "0.9.0"}, "jax 0.10.2 needs jaxlib<=0.10.2,>=0.10.1, and 0.9.0 is installed"),
        ("playground", {"mujoco": "3.11.0"}, "mujoco-mjx 4.2.0 needs mujoco>=4.2, and 3.11.0 is installed"),
        ("playground", {}, "flax 0.12.8, mujoco 4.2.0, mujoco-mjx 4.2.0): no attribute 'core'"),
    ],
)
def test_a_clash_of_versions_is_named_with_its_fix(refused, env, changes, cause):
    message = refused(env, FITTING | changes, "raise AttributeError(\"no attribute 'core'\")")
    assert cause in message and message.endswith(f"pip install -c constraints.txt -e '.[{env}]'")


def test_an_unknown_game_gets_the_nearest_name():
    message = refusal(train, "run", "env=craftax", "env.task=Craftax-Classic-Symbolic", "vec=gpu")
    assert "env.task cannot be" in message and "Did you mean Craftax-Classic-Symbolic-v1?" in message


def test_the_versions_are_those_of_the_extras():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extra, needs in NEEDS.items():
        assert {need for need in needs if ">" in need} == {*extras["jax"], *extras[extra]} - {
            "manyfold-rl[jax]"
        }
