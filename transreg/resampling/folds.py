"""Seeded assignment of rows to folds, which does not depend on how the rows are stored."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from transreg.columns import Codes, Factor, Floats
from transreg.covariance.clusters import evaluate_variable
from transreg.covariance.newey_west import learn_time_variable
from transreg.errors import DataError, TransregError, format_count
from transreg.matrix.design import Variable
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.model_spec import NeweyWest
from transreg.models.model import FittedModel
from transreg.passes.hashing import Hashes
from transreg.passes.quantiles import quantiles
from transreg.passes.scheduler import run_passes
from transreg.resampling.units import FittedRows, Units, learn_units
from transreg.sources import Block, Source
from transreg.sources.derived import RowSelection, SelectedRows, load_if_small
from transreg.transforms.expression import as_numbers, get_input_columns

_MAX_RANKED_UNITS = 2**14  # beyond this, hashing alone balances ten folds to a few percent


@dataclass(frozen=True, eq=False)
class Folds:
    """`count` folds. `assign_rows` gives the fold of each row of a block that has `columns`.

    If `is_forward`, fold k is predicted from the earlier folds only, and the first period is fold -1.
    """

    count: int
    assign_rows: Callable[[Block], Codes]
    columns: tuple[str, ...]
    description: str
    is_forward: bool = False
    cache: dict[tuple[int, int], Codes] | None = field(default=None, repr=False)  # for in-memory rows

    def get_codes(self, block: Block) -> Codes:
        """Return the fold of each row of `block`."""
        if self.cache is None:
            return self.assign_rows(block)
        if (key := (block.start, block.size)) not in self.cache:
            self.cache[key] = self.assign_rows(block).astype(np.min_scalar_type(-self.count - 1))
        return self.cache[key]

    def select_training_rows(self, source: Source, fold: int) -> Source:
        """Return the rows of `source` from which `fold` is predicted."""
        is_training = operator.lt if self.is_forward else operator.ne
        selection = RowSelection(lambda block: np.flatnonzero(is_training(self.get_codes(block), fold)), self.columns)
        return SelectedRows(source, selection)


def learn_folds(
    models: Sequence[FittedModel], source: Source, fold_count: int, groups: object, seed: int
) -> tuple[Folds, Source]:
    """Return at most `fold_count` folds of the rows that all `models` use, and `source` with the columns they read."""
    fitted = FittedRows.from_models(models)
    time_series = {model.spec.vcov.time: model for model in models if isinstance(model.spec.vcov, NeweyWest)}
    if time_series and groups is None:
        if len(time_series) > 1:
            raise TransregError("the models have different times in newey_west(), so they cannot share folds.")
        folds, source = _learn_forward_folds(next(iter(time_series.values())), source, fitted, fold_count)
    else:
        units, _, source = learn_units(models, source, "groups", groups)
        max_count = max(_MAX_RANKED_UNITS, 16 * fold_count)
        keys = units.list_keys(source, fitted, seed, max_count)
        if len(keys) < 2:
            unit_text = format_count(len(keys), "cluster" if units.variables else "row")
            raise DataError(f"cross-validation needs at least 2 folds, but the models share {unit_text}.")
        fold_count = min(fold_count, len(keys))
        assign_rows = partial(_assign_units, units, keys if len(keys) < max_count else None, fold_count, seed)
        description = f"{fold_count:,}-fold cross-validation" + (
            f", with each {units.label} in one fold" if units.variables else ""
        )
        folds = Folds(fold_count, assign_rows, units.columns, description)
    source = load_if_small(source, models[0].counts.total)
    return replace(folds, cache={} if source.in_memory else None), source


def _assign_units(units: Units, sorted_keys: Hashes | None, fold_count: int, seed: int, block: Block) -> Codes:
    """Return each row's fold: the rank of its key in `sorted_keys`, or else the key itself, modulo `fold_count`."""
    keys = units.compute_keys(block, seed)
    return (
        (keys % fold_count).astype(np.intp) if sorted_keys is None else np.searchsorted(sorted_keys, keys) % fold_count
    )


def _learn_forward_folds(
    model: FittedModel, source: Source, fitted: FittedRows, fold_count: int
) -> tuple[Folds, Source]:
    """Return folds that split time into `fold_count` + 1 periods with equal numbers of rows. Ties stay together."""
    assert isinstance(model.spec.vcov, NeweyWest)
    time, _ = learn_time_variable(model, model.spec.vcov, model.get_fitting_data().source)
    columns = () if time is None else tuple(get_input_columns(time.expr))
    source = source.select(tuple(dict.fromkeys([*source.prototypes, *columns])))
    get_times = partial(_get_times, time)
    learner = quantiles(lambda block: get_times(block)[fitted(block)], np.linspace(0, 1, fold_count + 2)[1:].tolist())
    boundaries = np.unique(run_passes(learner, source.reduce, operator.call))[:-1]
    if not len(boundaries):
        raise DataError("forward validation needs several times, but nearly all rows have the last one. Pass groups=.")
    description = f"Forward validation in {format_count(len(boundaries), 'fold')}, each predicted from earlier times"
    return Folds(
        len(boundaries), lambda block: np.searchsorted(boundaries, get_times(block)) - 1, columns, description, True
    ), source


def _get_times(time: Variable | None, block: Block) -> Floats:
    """Return the value of `time` in each row of `block`, or the row's position if `time` is None."""
    if time is None:
        return np.arange(block.start, block.start + block.size, dtype=float)
    value = evaluate_variable(time, ModelFrame(block, block.size, ()))
    return value.codes.astype(float) if isinstance(value, Factor) else np.asarray(as_numbers(value))
