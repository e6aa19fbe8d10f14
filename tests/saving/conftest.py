import importlib.util
import json
import sys
from pathlib import Path

import pytest

import transreg as tr
from transreg.saving.file import VERSION, compute_checksum
from transreg.transforms.registry import FUNCTIONS, inspect_function

FIXTURES = Path(__file__).parents[1] / "fixtures"

# A test with one of these parameters runs once for each file that an earlier release wrote.
FILE_PATTERNS = {
    "case_file": "v*/*.json",
    "kind_file": "v*/kinds/*.json",
    "version_2_file": "v2/**/*.json",
    "any_file": "**/*.json",
}

_spec = importlib.util.spec_from_file_location("saved_models", FIXTURES / "saved.py")
SAVED = sys.modules["saved_models"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(SAVED)


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", [*SAVED.RECORDED["cases"], *SAVED.RECORDED["estimated"]])
    for name, pattern in FILE_PATTERNS.items():
        if name in metafunc.fixturenames:
            files = sorted((FIXTURES / "saved").glob(pattern))
            metafunc.parametrize(name, files, ids=["-".join(file.with_suffix("").parts[-2:]) for file in files])


@pytest.fixture
def saved(monkeypatch):
    """Return the module that wrote the fixture files, with its data, its fits and R's results."""
    monkeypatch.setitem(FUNCTIONS, "cap", inspect_function(SAVED.Cap.learn))
    return SAVED


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


@pytest.fixture
def round_trip(path):
    def save_and_load(model, **options):
        tr.save(model, path)
        return tr.load(path, **options)

    return save_and_load


@pytest.fixture
def write_document(path):
    """Return a function that writes any `model` document to `path` with a matching checksum."""

    def write_model(model, version=VERSION):
        path.write_text(
            json.dumps(
                {"format": "transreg model", "version": version, "checksum": compute_checksum(model), "model": model}
            )
        )
        return path

    return write_model
