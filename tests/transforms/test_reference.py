"""The reference page lists every registered function and constant."""

import re
from pathlib import Path

from transreg.transforms.names import CONSTANTS
from transreg.transforms.registry import FUNCTIONS

PAGE = (Path(__file__).parents[2] / "docs" / "formulas.md").read_text(encoding="utf-8")


def is_builtin(function):
    return getattr(function.learn, "func", function.learn).__module__.startswith("transreg.")


def test_every_function_and_constant_is_documented():
    examples = {"cap", "dozen"}  # which doctests register
    names = {name for name, function in FUNCTIONS.items() if is_builtin(function)} - examples | set(CONSTANTS)
    python_spellings = {name for name in names if name.startswith(("np.", "numpy.", "math.", "NA_"))}
    assert names - python_spellings - set(re.findall(r"[\w.]+|\[", PAGE)) == set()
