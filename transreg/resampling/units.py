"""The independent units of a model's rows, which are resampled or assigned to folds: rows, or whole clusters."""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from transreg.columns import Mask, is_missing
from transreg.covariance.clusters import attach_clusters, evaluate_variable, learn_clusters
from transreg.errors import DataError, TransregError
from transreg.matrix.design import Design, Variable
from transreg.matrix.model_frame import ModelFrame, build_model_frame
from transreg.models.model import FittedModel
from transreg.passes.hashing import Hashes, hash_rows, sort_distinct_hashes
from transreg.sources import Block, Source
from transreg.transforms.expression import get_input_columns


@dataclass(frozen=True, eq=False)
class Units:
    """The clusters that the combinations of `variables` define or, with no variables, single rows."""

    variables: tuple[Variable, ...] = ()

    @property
    def label(self) -> str:
        return ":".join(variable.label for variable in self.variables)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple({name: None for variable in self.variables for name in get_input_columns(variable.expr)})

    def compute_keys(self, block: Block, seed: int = 0) -> Hashes:
        """Return for each row a hash of `seed` and its cluster's label, or its position. Storage has no effect."""
        frame = ModelFrame(block, block.size, ())
        values = [evaluate_variable(variable, frame) for variable in self.variables]
        labels: list[Any] = values or [np.arange(block.start, block.start + block.size)]
        return hash_rows([np.array([seed], np.uint64), *labels])

    def list_keys(self, source: Source, fitted: FittedRows, seed: int = 0, max_count: int | None = None) -> Hashes:
        """Return the lowest `max_count` distinct keys of the `fitted` rows, in ascending order, from one pass."""

        def list_block_keys(block: Block) -> Hashes:
            is_fitted = fitted(block)
            for variable in self.variables:
                is_unlabelled = is_missing(evaluate_variable(variable, ModelFrame(block, block.size, ()))) & is_fitted
                if is_unlabelled.any():
                    rows = block.sample_rows(np.flatnonzero(is_unlabelled))
                    raise DataError(f"{variable.label} is missing in {rows}. Fill it in, or refit without those rows.")
            return select_lowest(self.compute_keys(block, seed)[is_fitted])

        def select_lowest(keys: Hashes) -> Hashes:
            return sort_distinct_hashes(keys)[:max_count]

        return source.reduce(list_block_keys, lambda first, second: select_lowest(np.append(first, second)))


@dataclass(frozen=True, eq=False)
class FittedRows:
    """Marks the rows of a block that each of `designs` uses with a positive weight."""

    designs: tuple[Design, ...]

    @classmethod
    def from_models(cls, models: Iterable[FittedModel]) -> FittedRows:
        """Return the mask for `models`. A design that uses every row need not be evaluated."""
        return cls(
            tuple(model.get_fitting_data().design for model in models if model.counts.positive < model.counts.total)
        )

    def __call__(self, block: Block) -> Mask:
        counts = np.zeros(block.size, np.intp)
        for design in self.designs:
            frame = build_model_frame(design, block)
            counts[
                frame.get_block_indices(np.ones(frame.size, bool) if frame.weights is None else frame.weights > 0)
            ] += 1
        return counts == len(self.designs)


def learn_units(
    models: Sequence[FittedModel], source: Source, argument_name: str, argument: object
) -> tuple[Units, tuple[Units, ...], Source]:
    """Return the units, every grouping that is nested in them, and `source` with the columns that they read.

    `argument` is as `cluster=` of `lm`. None selects the clusters or random groups of `models`, and False single rows.
    Of several groupings, the one that contains all the others is used.
    """
    model, selected = models[0], tuple(source.prototypes)
    model = model.with_fields(fitting_data=replace(model.get_fitting_data(), source=source))
    random_groups = [text for other in models for text in other.random_effect_groups]
    if argument is None:
        expressions = [*(text for other in models for text in other.spec.cluster), *random_groups]
    elif argument is False:
        expressions = []
    else:
        cluster_expressions, source = attach_clusters(model, argument)
        expressions = list(cluster_expressions)
    if not expressions:
        return Units(), (), source
    distinct = list(dict.fromkeys([*expressions, *random_groups]))
    clustering, rows = learn_clusters(model, distinct, source)
    groupings = dict(zip(distinct, map(Units, clustering.dimensions), strict=True))
    source = rows.source.select(tuple(dict.fromkeys([*selected, *rows.source.prototypes])))
    if len(groupings) == 1:
        return groupings[expressions[0]], (groupings[expressions[0]],), source

    def count_units(*parts: Units) -> int:
        return len(Units(sum((part.variables for part in parts), ())).list_keys(source, FittedRows.from_models(models)))

    counts = {text: count_units(grouping) for text, grouping in groupings.items()}
    outermost = groupings[min(expressions, key=counts.__getitem__)]
    nested = {text: part for text, part in groupings.items() if count_units(part, outermost) == counts[text]}
    if crossed := [groupings[text].label for text in expressions if text not in nested]:
        raise TransregError(
            f"the rows are grouped by {outermost.label} and by {crossed[0]}, and neither contains the other, so there "
            f'are no independent units. Choose one, as in {argument_name}="{outermost.label}".'
        )
    return outermost, tuple(nested.values()), source


def check_integer(name: str, value: object, minimum: int) -> None:
    """Raise `TransregError` unless the argument `name` is an integer from `minimum` to 2^63 - 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not minimum <= int(value) < 2**63:
        raise TransregError(f"{name} must be an integer, {minimum} or more, not {value!r:.60}.")
