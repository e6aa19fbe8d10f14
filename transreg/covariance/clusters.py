"""Cluster membership of the fitted rows, and sums by cluster in bounded memory."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from transreg.columns import (
    EXACT_INTEGER_LIMIT,
    Codes,
    Factor,
    Floats,
    Mask,
    Matrix,
    Text,
    Value,
    get_remainders,
    is_missing,
)
from transreg.errors import DataError, FormulaError, TransregError, format_count
from transreg.formula import Node, deparse_expression, format_label, parse_expression
from transreg.formula.ast import Chain, Name, Number
from transreg.linalg.group_sums import sum_sorted_groups
from transreg.matrix.conform import conform_column
from transreg.matrix.design import Variable
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.learn import expand_formula, learn_design
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.model_spec import CLUSTER_COLUMN_PREFIX, ModelSpec
from transreg.models.model import FittedModel
from transreg.passes import hashing
from transreg.sources import Source
from transreg.sources.memory import align_to_index
from transreg.sources.source import RowErrors
from transreg.transforms.expression import as_numbers, evaluate_expression, get_input_columns

ClusterKeys = NDArray[np.uint64]

_MAX_CLUSTER_DIMENSIONS = 4  # d dimensions need sums for 2^d - 1 subsets


@dataclass(frozen=True, eq=False)
class Clustering:
    """The clustering dimensions. Each is the interaction of one or more variables, usually one."""

    dimensions: tuple[tuple[Variable, ...], ...]

    @property
    def labels(self) -> list[str]:
        return [":".join(variable.label for variable in dimension) for dimension in self.dimensions]

    def compute_keys(self, frame: ModelFrame, has_weight: Mask) -> tuple[list[ClusterKeys], RowErrors]:
        """Return each dimension's cluster key for every row of `frame`, and the rows with an invalid label.

        Keys are consistent across blocks. Only rows where `has_weight` is true need a label.
        """
        row_errors: dict[tuple[str, str], Any] = {}

        def hash_variable(variable: Variable) -> ClusterKeys:
            value = evaluate_variable(variable, frame)
            if (missing := is_missing(value) & has_weight).any():
                message = f"the cluster {variable.label} is missing in", ". Fill it in, or refit without those rows."
                row_errors[message] = frame.block.sample_rows(frame.get_block_indices(missing))
            if isinstance(value, Factor):
                return value.codes.astype(np.uint64)
            if isinstance(value, Text):
                return hashing.to_words(value)
            if get_remainders(value) is None and (rounded := np.abs(as_numbers(value)) >= EXACT_INTEGER_LIMIT).any():
                message = f"the cluster {variable.label} is too large a float to be exact in", ". Read it as integers."
                row_errors[message] = frame.block.sample_rows(frame.get_block_indices(rounded))
            return hashing.to_words(value)

        return [cross_keys(map(hash_variable, dimension)) for dimension in self.dimensions], row_errors


class KeyedSums(NamedTuple):
    """Totals by key. `keys` is sorted, and `totals` has shape (columns, keys)."""

    keys: NDArray[Any]
    totals: Floats


def cross_keys(keys: Iterable[ClusterKeys]) -> ClusterKeys:
    """Return one key per row for the interaction of several key arrays."""
    return reduce(lambda first, second: hashing.hash_rows([first, second]), keys)


def sum_by_key(keys: NDArray[Any], values: Floats, max_keys: int) -> KeyedSums:
    """Return the totals of `values`, of shape (columns, rows), for the `max_keys` lowest keys.

    A key that is among the lowest overall is among the lowest of every block, so merged totals are complete.
    """
    order = np.argsort(keys)
    keys = keys[order]
    starts = _find_key_starts(keys)
    if len(starts) > max_keys:
        order, starts = order[: starts[max_keys]], starts[:max_keys]
    values = values.take(order, axis=1)
    return KeyedSums(keys[starts], values if len(starts) == len(order) else sum_sorted_groups(values, starts))


def merge_keyed_sums(parts: Sequence[KeyedSums], max_keys: int) -> KeyedSums:
    """Return the totals of all `parts` for the `max_keys` lowest keys."""
    if len(parts) == 1:
        return parts[0]
    all_keys = np.concatenate([part.keys for part in parts])
    order = all_keys.argsort(kind="stable")  # fast on presorted segments
    starts, codes = _find_key_starts(all_keys.take(order)), np.empty(len(order), np.intp)
    codes[order] = np.arange(len(starts)).repeat(np.diff(starts, append=len(order)))
    keys = all_keys.take(order.take(starts[:max_keys]))
    totals = np.zeros((len(parts[0].totals), len(keys)))
    for part in parts:
        indices, codes = codes[: len(part.keys)], codes[len(part.keys) :]
        indices = indices[indices < len(keys)]
        for total, column in zip(totals, part.totals, strict=True):  # by column, to avoid a large temporary
            total[indices] += column[: len(indices)]
    return KeyedSums(keys, totals)


def attach_clusters(model: FittedModel, cluster: object) -> tuple[tuple[str, ...], Source]:
    """Return one expression per dimension of the `cluster` argument, and the source with any label arrays attached."""
    source, expressions = model.get_fitting_data().source, []
    for dimension in _split_cluster_argument(cluster, source):
        if isinstance(dimension, str):
            expressions += _parse_cluster_expressions(as_expression(dimension, source))
        else:
            series_name = getattr(dimension, "name", None)
            description = series_name if isinstance(series_name, str) else "the given labels"
            name = f"{CLUSTER_COLUMN_PREFIX}{len(expressions) + 1}) {description}"
            source = source.attach_column(name, _encode_labels(model, dimension))
            expressions.append(format_label(Name(name)))
    if not 1 <= len(expressions) <= _MAX_CLUSTER_DIMENSIONS:
        raise TransregError(
            f"cluster takes from 1 to {_MAX_CLUSTER_DIMENSIONS} variables, but was given {len(expressions):,}."
        )
    return tuple(expressions), source


def learn_clusters(model: FittedModel, expressions: Sequence[str], source: Source) -> tuple[Clustering, FittingData]:
    """Return the clustering for `expressions`, and the fitting data extended with the columns that they read."""
    nodes = [_split_interaction(parse_expression(dimension)) for dimension in expressions]
    attached = {
        node.name
        for dimension in nodes
        for node in dimension
        if isinstance(node, Name) and node.name.startswith(CLUSTER_COLUMN_PREFIX)
    }
    if attached - set(source.names):
        raise TransregError(
            "cluster was an array, which new data and saved models lack. Pass cluster= again, or cluster=False."
        )
    texts = [text[slice(*node.span)] for text, dimension in zip(expressions, nodes, strict=True) for node in dimension]
    cluster_variables, rows = learn_auxiliary_variables(model, texts, source)
    if matrix_labels := [
        variable.label for variable in cluster_variables if isinstance(variable.expr.prototype, Matrix)
    ]:
        raise TransregError(f"a cluster must be one column of labels, but {matrix_labels[0]} is a matrix.")
    variables = iter(cluster_variables)
    return Clustering(
        tuple(
            tuple(replace(next(variables), label=_format_cluster_label(node)) for node in dimension)
            for dimension in nodes
        )
    ), rows


def learn_auxiliary_variables(
    model: FittedModel, expressions: Sequence[str], source: Source
) -> tuple[tuple[Variable, ...], FittingData]:
    """Return variables for `expressions` outside the formula, and the fitting data with the columns that they read."""
    spec = ModelSpec("~ 1", env=model.spec.env, required=tuple(expressions))
    design, learned_source = learn_design(spec, expand_formula(spec.formula, source), source)
    if source is model.get_fitting_data().source and design.inputs.keys() <= source.prototypes.keys():
        return design.required, model.get_fitting_data()
    return design.required, replace(
        model.get_fitting_data(), source=learned_source.select(tuple({**model.design.inputs, **design.inputs}))
    )


def evaluate_variable(variable: Variable, frame: ModelFrame) -> Value:
    """Return the value of an auxiliary `variable` for the rows of `frame`."""
    inputs = get_input_columns(variable.expr).items()
    return evaluate_expression(
        variable.expr, {name: conform_column(name, frame.get_column(name), prototype) for name, prototype in inputs}
    )


def as_expression(text: str, source: Source) -> str:
    """Return `text` as an expression, back-quoting it if it is exactly a column name."""
    return format_label(Name(text)) if text in source.names else text


def _format_cluster_label(node: Node) -> str:
    if isinstance(node, Name):
        return node.name.partition(") ")[2] if node.name.startswith(CLUSTER_COLUMN_PREFIX) else node.name
    return deparse_expression(node)


def _find_key_starts(keys: NDArray[Any]) -> Codes:
    """Return the index of the first occurrence of each distinct value in the sorted `keys`."""
    return np.flatnonzero(np.append(len(keys) > 0, keys[1:] != keys[:-1]))


def _split_cluster_argument(cluster: Any, source: Source) -> list[Any]:
    """Return one item per clustering dimension: an expression or an array of labels."""
    if isinstance(cluster, pd.DataFrame):
        return [column for _, column in cluster.items()]
    if isinstance(cluster, np.ndarray) and cluster.ndim == 2:
        return list(cluster.T)
    if isinstance(cluster, list | tuple):
        are_names = len(cluster) <= _MAX_CLUSTER_DIMENSIONS and (
            len(cluster) != source.size or set(map(str, cluster)) <= {*source.names}
        )
        if all(
            are_names if isinstance(item, str) else hasattr(item, "__len__")
            for item in cluster[: _MAX_CLUSTER_DIMENSIONS + 1]
        ):
            return list(cluster)
    if isinstance(cluster, dict | set) or not hasattr(cluster, "__len__") or getattr(cluster, "ndim", 1) == 0:
        raise TransregError(
            f'cluster must name columns, as in "firm" or "firm + year", or label each row, not be {cluster!r:.60}.'
        )
    return [cluster]


def _parse_cluster_expressions(text: str) -> list[str]:
    """Split `text` into dimensions. As in a formula, `a + b` is two dimensions and `a:b` is one."""
    text = text.strip().removeprefix("~").lstrip()
    dimensions = [_split_interaction(dimension) for dimension in _split_operands(parse_expression(text), "+")]
    for node in (node for dimension in dimensions for node in dimension):
        if isinstance(node, Chain) and {"+", "-", "*"} & set(node.operators):
            hint = "in cluster, write a + b for two ways, a:b for each combination, and arithmetic inside I()."
            raise FormulaError(hint, text, node.span)
    return [text[dimension[0].span[0] : dimension[-1].span[1]] for dimension in dimensions]


def _split_operands(node: Node, operator_symbol: str) -> tuple[Node, ...]:
    return node.operands if isinstance(node, Chain) and set(node.operators) == {operator_symbol} else (node,)


def _split_interaction(dimension: Node) -> list[Node]:
    """Return the variables of an interaction. As in a fixed effect, `a^b` means `a:b` unless b is a number."""
    match dimension:
        case Chain(operands, (":", *_) | ("^",)) if not isinstance(operands[-1], Number):
            return [factor for operand in operands for factor in _split_interaction(operand)]
    return [dimension]


def _encode_labels(model: FittedModel, labels: Any) -> Any:
    """Return `labels` as a code for each row of the data. As in R, `labels` may cover only the fitted rows."""
    if not isinstance(labels, pd.Series | pd.Index | pd.api.extensions.ExtensionArray | np.ndarray | list | tuple):
        return labels
    column, counts = pd.Series(labels), model.counts
    codes = column.factorize()[0]
    column = pd.Series(np.where(codes < 0, np.nan, codes), column.index)
    if len(column) != counts.fitted or counts.fitted == counts.total:
        if isinstance(labels, pd.Series):
            return column
        if len(column) == counts.total:
            return column.to_numpy()
        raise DataError(
            f"cluster has {format_count(len(column), 'label')}, but the data has {format_count(counts.total, 'row')}."
        )

    def get_row_positions(frame: ModelFrame) -> list[tuple[Any, Sequence[object]]]:
        positions = frame.block.start + frame.get_block_indices(np.ones(frame.size, bool))
        return [(positions, frame.block.get_row_labels(positions))]

    positions, names = zip(*model.get_fitting_data().reduce(get_row_positions, operator.add), strict=True)
    index = pd.Index([name for block_names in names for name in block_names])
    if isinstance(labels, pd.Series) and not column.index.equals(index):
        column = align_to_index("cluster", column, index, model.get_fitting_data().source.indexed)
    all_row_codes = np.full(counts.total, np.nan)
    all_row_codes[np.concatenate(positions)] = column.to_numpy()
    return all_row_codes
