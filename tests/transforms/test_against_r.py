"""Values, labels and contrasts compared with R's, and invariants of every recorded expression."""

import dataclasses
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from transreg.columns import Days, Factor, Logical, Matrix, Text, take_rows
from transreg.printing.collation import compute_collation_key
from transreg.transforms import Expr, build_contrast_matrix
from transreg.transforms.expression import as_numbers, as_value

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "transforms.json").read_text(encoding="utf-8"))


def parse_floats(values):
    return np.array([np.nan if value in (None, "NA") else float(value) for value in values])


def make_read_only(array):
    array.flags.writeable = False  # so that a transform that mutates its input fails
    return array


def build_column(name, recorded):
    kind, values = recorded["kind"], recorded["values"]
    if kind == "text":
        return as_value(tuple(np.nan if value is None else value for value in values))
    if kind in ("factor", "ordered"):
        codes = np.nan_to_num(parse_floats(values)).astype(np.int8) - 1
        return Factor(make_read_only(codes), tuple(recorded["labels"]), kind == "ordered")
    numbers = make_read_only(parse_floats(values))
    return Logical(numbers) if kind == "logical" else Days(numbers, True) if name == "day" else numbers


DATA, NEW = (
    {name: build_column(name, recorded) for name, recorded in RECORDED[part].items()} for part in ("data", "new")
)


def describe_value(value):
    if isinstance(value, Text):
        return "text", None, [value.labels[code] if code >= 0 else None for code in value.codes]
    if isinstance(value, Factor):
        positions = np.where(value.codes < 0, np.nan, value.codes + 1)
        return "ordered" if value.ordered else "factor", list(value.labels), positions
    if isinstance(value, Matrix) and len(value.labels) > 1:
        return "matrix", list(value.labels), value.values.ravel()
    return "logical" if isinstance(value, Logical) else "numbers", None, as_numbers(value).ravel()


def assert_value_equal(value, kind, labels, values):
    actual = describe_value(as_value(value) if isinstance(value, float | bool | str | tuple) else value)
    assert actual[:2] == (kind, labels)
    if kind == "text":
        assert actual[2] == values
    else:
        np.testing.assert_allclose(
            actual[2], parse_floats(values), rtol=1e-9, atol=1e-10 if kind == "matrix" else 1e-14
        )


def assert_recorded(value, recorded):
    assert_value_equal(value, recorded["kind"], recorded.get("labels"), recorded["values"])


@pytest.mark.parametrize("text", RECORDED["values"])
def test_values_match_r_for_any_block_size(make_data, text):
    for block_size in (None, 1, 5):
        assert_recorded(make_data(DATA, block_size).evaluate_text(text), RECORDED["values"][text])


@pytest.mark.filterwarnings("ignore:.*beyond the range that bs")
@pytest.mark.parametrize("text", RECORDED["predictions"])
def test_values_on_new_rows_match_r(make_data, text):
    assert_recorded(make_data(NEW).apply(make_data(DATA).learn(text)), RECORDED["predictions"][text])


@pytest.mark.parametrize("text", RECORDED["contrasts"])
def test_contrast_matrices_match_r(make_data, text):
    factor = make_data(DATA).evaluate_text(text)
    matrix, labels = build_contrast_matrix(factor.contrast, factor.labels)
    assert list(labels) == RECORDED["contrasts"][text]["labels"]
    np.testing.assert_allclose(matrix.T.ravel(), RECORDED["contrasts"][text]["values"], atol=1e-11)


def test_collation_order_matches_r():
    reversed_order = RECORDED["sorted"][::-1]
    assert sorted(reversed_order, key=compute_collation_key) == RECORDED["sorted"]


def learn_recorded_expressions(make_data):
    exprs = (make_data(DATA).learn(text) for text in [*RECORDED["values"], *RECORDED["contrasts"]])
    return [expr for expr in exprs if isinstance(expr, Expr)]


def test_unpickled_expression_on_single_row_matches_full_block(make_data):
    single_rows = {
        row: make_data({name: take_rows(value, slice(row, row + 1)) for name, value in DATA.items()})
        for row in (0, 3, 6)
    }
    for expr in learn_recorded_expressions(make_data):
        full_result, copy = make_data(DATA).apply(expr), pickle.loads(pickle.dumps(expr))
        for row, single_row in single_rows.items():
            assert_value_equal(single_row.apply(copy), *describe_value(take_rows(full_result, slice(row, row + 1))))


def test_transform_state_is_frozen_and_json_serialisable(make_data):
    pending = learn_recorded_expressions(make_data)
    while pending:
        expr = pending.pop()
        pending += expr.arguments
        fields = dataclasses.asdict(expr.transform)
        assert list(json.loads(json.dumps(fields))) == list(fields)
        assert expr.transform.__dataclass_params__.frozen
