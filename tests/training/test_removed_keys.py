import pytest

from tests.commands import refusal, train


@pytest.mark.slow
@pytest.mark.parametrize("key", ["seed", "log.info"])
def test_a_removed_setting_is_named(key):
    assert f"{key.split('.')[-1]} is needed" in refusal(train, "run", f"~{key}")
