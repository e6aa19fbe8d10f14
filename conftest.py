import pytest

from transreg.transforms.registry import FUNCTIONS


@pytest.fixture(autouse=True)
def _own_registry():
    """What a test or a docstring registers must not reach the next one."""
    before = dict(FUNCTIONS)
    yield
    FUNCTIONS.clear()
    FUNCTIONS.update(before)
