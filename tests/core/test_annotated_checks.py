"""Arguments are checked and converted by their annotations."""

import inspect
from typing import Annotated

import pytest
from gymnasium import spaces

from rl.agents.droq import DroQ
from rl.core.checks import Count, Positive, Share, annotated_check, checked, choice
from rl.core.errors import ArgumentError
from rl.core.spec import EnvSpec
from rl.nets import MLP


class Base:
    rate: Positive

    @checked
    def __init__(
        self,
        steps: Count,
        gamma: "Share" = 1,
        *rest: int,
        limit: Positive | None = None,
        kind: Annotated[str, choice("huber", "mse")] = "mse",
        other: int = 0,
    ) -> None:
        self.values = steps, gamma, rest, limit, kind, other


class Derived(Base):
    gamma: float

    def __init__(self, **kwargs):
        super().__init__(**kwargs)


def test_annotated_arguments_are_converted_and_the_others_pass():
    values = Base(1e5, 0, -1, -2, limit=None, other="any").values
    assert repr(values) == "(100000, 0.0, (-1, -2), None, 'mse', 'any')"
    assert list(inspect.signature(Base).parameters) == ["steps", "gamma", "rest", "limit", "kind", "other"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"steps": 1.5}, "steps must be a whole number of at least 1, not 1.5."),
        ({"gamma": None}, "gamma must be a number from 0 to 1, not None."),
        ({"limit": 0}, "limit must be a number above 0, not 0."),
        ({"kind": "hubre"}, "kind cannot be 'hubre'. Did you mean huber"),
    ],
)
def test_a_bad_value_is_refused_through_a_subclass(keys, message):
    with pytest.raises(ArgumentError, match=message):
        Derived(**{"steps": 1} | keys)


def test_an_unknown_key_raises_pythons_own_error():
    with pytest.raises(TypeError, match=r"Base.__init__\(\) got an unexpected keyword argument 'step'"):
        Derived(step=1)


def test_a_check_is_found_in_a_base_class():
    for name in ("gamma", "rate"):
        with pytest.raises(ArgumentError, match=name):
            annotated_check(Derived, name)(name, -1)
    assert annotated_check(Derived, "other") is None


def test_an_agent_that_is_built_directly_checks_its_parents_keys():
    spec = EnvSpec(spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,)))
    with pytest.raises(ArgumentError, match="tau must be a number above 0"):
        DroQ(spec, MLP, tau=0)
    assert repr(DroQ(spec, MLP, policy_delay=1e1).policy_delay) == "10"
