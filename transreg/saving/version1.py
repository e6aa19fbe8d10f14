"""The migration from format version 1, whose files hold only linear models with ordinary errors."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from transreg.columns import Factor, Text, Value, as_version_1
from transreg.passes.hashing import MISSING_WORD
from transreg.printing.numbers import as_character
from transreg.sources import Block
from transreg.sources.streaming import StreamedSource
from transreg.transforms.expression import Transform, as_numbers
from transreg.transforms.text import merge_duplicate_labels

_LONG_NUMBER_PATTERN = re.compile(r"\d{16}|\de\+1[5-9]")
_STRING_OR_LONG_INTEGER_PATTERN = re.compile(r"""(["'`])(?:\\.|(?!\1).)*\1|(?<![\w.])(\d{16,})L?(?![\w.])""", re.DOTALL)
_LABELLING_STEPS = ("factor", "as_character", "paste")
_RENAMED_STEP_KEYS = {
    "in": {"as_text": "textual"},
    "ifelse": {"result": "kind"},
    "cut": {"labels": "names"},
    "factor": {"levels": "labels", "missing_code": "missing"},
    "poly": {"count": "size"},
    "bs": {"warns_of": "watched"},
    "env_function": {"result": "kind", "columns": "width"},
}


@dataclass(frozen=True)
class RoundedLabels(Transform):
    """Labels numbers as version 1 did, rounding even integers to 15 significant digits."""

    saved_as = "rounded_labels"

    def apply(self, x: Value) -> Value:
        if not isinstance(x, np.ndarray):
            return x
        codes, distinct = pd.factorize(np.asarray(x))
        return merge_duplicate_labels(codes, [*map(as_character, distinct.tolist())])


class Version1Source(StreamedSource):
    """A source that yields values as version 1 read them, for learning a subset again."""

    @property
    def prototypes(self) -> Mapping[str, Value]:
        return {name: as_version_1(example) for name, example in self.inner.prototypes.items()}

    def reduce[S](self, summarise: Callable[[Block], S], merge: Callable[[S, S], S]) -> S:
        return self.inner.reduce(lambda block: summarise(block.as_version_1()), merge)


def migrate_version_1(old: dict[str, Any]) -> dict[str, Any]:
    """Return `old`, the `model` of a version 1 file, in the form of version 2."""
    call, design, summaries = _rename_keys(old["call"], constants="env"), old["design"], old["summaries"]
    call |= {key: _convert_long_integers(call[key]) for key in ("formula", "weights", "subset", "offset") if call[key]}
    counts = _rename_keys(
        old["counts"],
        with_weight="positive",
        missing="omitted",
        response_checksum="checksum",
        position_checksum="positions",
    )
    return {
        "kind": "lm",
        "call": call
        | {key: {name: _migrate_constant(value) for name, value in call[key].items()} for key in ("contrasts", "env")},
        "data": old["data"],
        "coefficients": old["coefficients"],
        "design": {
            **design,
            "formula": call["formula"],
            "coding_version": 1,
            "columns": {name: _migrate_column_type(kind) for name, kind in design["columns"].items()},
            **{key: [*map(_migrate_variable, design[key])] for key in ("variables", "offsets")},
            **{key: None if design[key] is None else _migrate_variable(design[key]) for key in ("response", "weights")},
        },
        "counts": counts | {key: int(counts[key], 16) for key in ("checksum", "positions")},
        "triangle": _rename_keys(old["triangle"], powers="raw_powers"),
        "power": old["power"],
        "breakpoints": [_rename_keys(record, term="hinge") for record in old["breakpoints"]],
        "summaries": {
            **summaries,
            "smearing_is_the_mean": {},
            "digest": {"value": int(summaries["digest"], 16), "version": 1},
            "residuals": _rename_keys(summaries["residuals"], rows="labels"),
        },
    }


def to_version_1_hash_input(value: Value) -> Any:
    """Return the column `value` as version 1 hashed it: labels by SHA-256, and long integers as the nearest float."""
    if not isinstance(value, Text | Factor):
        return np.asarray(as_numbers(value))
    digests = (hashlib.sha256(label.encode(errors="surrogatepass")).digest() for label in value.labels)
    return np.array([*(int.from_bytes(digest[:8]) for digest in digests), MISSING_WORD], np.uint64).take(value.codes)


def _convert_long_integers(text: str) -> str:
    """Return the formula `text` with each integer of 16 or more digits as a float, which is how version 1 read it."""
    return _STRING_OR_LONG_INTEGER_PATTERN.sub(lambda match: f"{match[2]}.0" if match[2] else match[0], text)


def _migrate_column_type(old: dict[str, Any]) -> dict[str, Any]:
    """Return the column type in the form of version 2. Version 1 read every time in UTC, whatever its zone."""
    return _rename_keys(old, levels="labels") | ({"zone": "UTC"} if old["kind"] == "dates" else {})


def _migrate_variable(old: dict[str, Any]) -> dict[str, Any]:
    has_long_number = any(
        _LONG_NUMBER_PATTERN.search(value) for step in old["steps"] for value in step.get("values", ())
    )
    stack: list[list[dict[str, Any]]] = []  # the steps of each result so far
    for step in map(_migrate_step, old["steps"]):
        first = len(stack) - step.get("inputs", 0)
        for argument in stack[first:]:
            if has_long_number and step["step"] in _LABELLING_STEPS and argument[-1]["step"] != "constant":
                argument.append({"step": RoundedLabels.saved_as, "inputs": 1})
        stack[first:] = [[*(earlier for argument in stack[first:] for earlier in argument), step]]
    steps = [step for result in stack for step in result]
    return old | {"steps": steps, "contrast": _migrate_constant(old["contrast"])}


def _migrate_step(old: dict[str, Any]) -> dict[str, Any]:
    step = _rename_keys(old, **_RENAMED_STEP_KEYS.get(old["step"], {}))
    if step["step"] == "env_function":
        step["constants"] = [[position, _migrate_constant(value)] for position, value in step["constants"]]
    return step | {"contrast": _migrate_constant(step["contrast"])} if step["step"] == "contrast" else step


def _migrate_constant(old: Any) -> Any:
    """Return the constant in the form of version 2. Only a contrast is a JSON object, and only it has changed."""
    return _rename_keys(old, columns="how_many") if isinstance(old, dict) else old


def _rename_keys(old: dict[str, Any], /, **names: str) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in old.items()}
