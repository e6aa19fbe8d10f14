"""Fixtures shared by all tests."""

import pytest

from transreg.sources import source


@pytest.fixture
def set_block_rows(monkeypatch):
    """Return a function that sets the row count of a block for this test, so that small data span many blocks."""
    return lambda row_count: monkeypatch.setattr(source, "BLOCK_ROWS", row_count)


@pytest.fixture
def skip_model_checks(monkeypatch):
    """Make `interpret` treat every model as sound, for tests of its contrasts and wording on imperfect data."""
    monkeypatch.setattr("transreg.diagnostics.assessment.can_be_checked", lambda model: False)
