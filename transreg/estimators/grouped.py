"""Fitting one model to each group of rows, with a design that is learned once from all of them."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from transreg.columns import Codes, Days, Factor, Logical, Matrix, Text, Value, with_remainders
from transreg.errors import (
    DataError,
    TransregError,
    capture_warnings,
    format_count,
    format_list,
    suggest_name,
    warn,
)
from transreg.formula import parse_expression
from transreg.formula.ast import list_variable_names
from transreg.matrix.design import Design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.levels import ColumnLevels, learn_crossed_levels
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.model_spec import NeweyWest
from transreg.models.grouped import (
    GroupedModels,
    GroupEncoder,
    GroupEstimates,
    check_group_argument,
    find_redefined_coefficients,
    list_group_keys,
)
from transreg.models.model import FittedModel
from transreg.passes.scheduler import run_passes
from transreg.sources import Block, Source
from transreg.sources.derived import (
    MAX_LOADED_VALUES,
    RowSelection,
    SelectedRows,
    SharedState,
    iter_rows_by_code,
    load_selected_rows,
    take_block_rows,
)
from transreg.sources.restore import to_series
from transreg.transforms.expression import ColumnReference, Expr, evaluate_expression

type GroupEstimator = Callable[[FittingData, GroupEncoder, int], GroupEstimates | None]


@dataclass(frozen=True, eq=False)
class GroupFitter:
    """Fits groups of `source` with `fit_rows`, and caches the models. `row_counts` has the groups' sizes."""

    fit_rows: Callable[[Source], FittedModel]
    source: Source
    shared: SharedState
    encoder: GroupEncoder
    row_counts: Codes
    models: dict[int, FittedModel] = field(default_factory=dict)

    def iter_sources(self, codes: Iterable[int]) -> Iterator[tuple[int, SelectedRows]]:
        """Yield each of `codes` with its rows. Consecutive groups are loaded together, by one pass for each batch."""
        max_rows, row_count = MAX_LOADED_VALUES // len(self.source.prototypes), 0
        batch: list[int] = []
        for code in codes:
            if batch and row_count + self.row_counts[code] > max_rows:
                yield from self._load_groups(batch, row_count <= max_rows)
                batch, row_count = [], 0
            batch.append(code)
            row_count += self.row_counts[code]
        if batch:
            yield from self._load_groups(batch, row_count <= max_rows)

    def _load_groups(self, codes: Sequence[int], fits_in_memory: bool) -> Iterator[tuple[int, SelectedRows]]:
        names, blocks = tuple(self.source.prototypes), {}
        if fits_in_memory:
            selection = RowSelection(partial(_find_group_rows, self.encoder, np.array(codes)))
            batch = load_selected_rows(self.source, selection)
            blocks = {
                code: take_block_rows(batch, rows, names) for code, rows in iter_rows_by_code(self.encoder(batch))
            }
        for code in codes:
            selection = RowSelection(
                partial(_find_group_rows, self.encoder, np.array([code])), tuple(self.encoder.inputs)
            )
            yield code, SelectedRows(self.source, selection, self.shared, int(self.row_counts[code]), blocks.get(code))

    def fit_group(self, code: int, source: Source) -> FittedModel:
        """Fit the group `code` and cache its model, which retains the loaded rows only if the data is in memory."""
        model = self.fit_rows(source)
        self.models[code] = model if self.source.in_memory else _with_loaded_rows(model, None)
        return model


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _FittedGroups(GroupedModels):
    fitter: GroupFitter

    def iter_models(self, codes: Iterable[int], needs_rows: bool = False) -> Iterator[FittedModel]:
        fitter, codes = self.fitter, [int(code) for code in codes]
        reloads_rows = needs_rows and not fitter.source.in_memory
        sources = fitter.iter_sources([code for code in codes if reloads_rows or code not in fitter.models])
        for code in codes:
            if code not in fitter.models:
                yield fitter.fit_group(*next(sources))
            else:
                yield (
                    _with_loaded_rows(fitter.models[code], next(sources)[1].loaded)
                    if reloads_rows
                    else fitter.models[code]
                )


def fit_groups(
    by_names: Sequence[str],
    design: Design,
    shared: SharedState,
    fit_rows: Callable[[Source], FittedModel],
    covariance_arguments: tuple[object, object],
    estimate_groups: GroupEstimator | None = None,
) -> GroupedModels:
    """Return the models that `fit_rows` fits to each group of `shared.source`, whose `design` is already learned.

    `covariance_arguments` are `vcov` and `cluster`. `estimate_groups` computes the results of many groups in one pass,
    and their models are then built on demand.
    """
    source = shared.source
    source = source.select(
        tuple(dict.fromkeys([*design.inputs, *by_names, *_list_covariance_columns(*covariance_arguments, source)]))
    )
    encoder = _learn_groups(by_names, source)
    row_counts, subset_counts = _count_group_rows(design, source, encoder)
    groups = _build_group_frame(encoder)[subset_counts > 0]
    if groups.empty:
        raise DataError(f"there are no groups to fit: {format_list(by_names)} is missing in every row.")
    rows = FittingData(design, source)
    estimates = estimate_groups and estimate_groups(rows, encoder, len(row_counts))
    fitter = GroupFitter(fit_rows, source, shared, encoder, row_counts)
    pending = groups if estimates is None else groups[~estimates.is_regular[groups.index]]
    failures, warnings, failed_codes = {}, {}, []
    for key, (code, group_source) in zip(list_group_keys(pending), fitter.iter_sources(pending.index), strict=True):
        with capture_warnings() as messages:
            try:
                _warn_if_redefined(fitter.fit_group(code, group_source))
            except TransregError as error:
                failures[key] = str(error)
                failed_codes.append(code)
        if messages and key not in failures:
            warnings[key] = " ".join(messages)
    if len(failures) == len(groups):
        key, reason = next(iter(failures.items()))
        raise DataError(f"no group could be fitted. For {key!r}: {reason}")
    _warn_about_groups(failures, warnings)
    return _FittedGroups(
        formula=design.terms.format_with_dot_expanded(),
        rows=rows,
        encoder=encoder,
        groups=groups.drop(failed_codes),
        estimates=estimates,
        failures=failures,
        warnings=warnings,
        fitter=fitter,
    )


def parse_by_argument(by: object, source: Source) -> list[str]:
    """Return the names in `by`, which must be distinct columns of `source`."""
    names: list[Any] = list(by) if isinstance(by, list | tuple) else [by]
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise TransregError(f'by must name distinct columns, as in by="g" or by=["g", "h"], not be {by!r:.60}.')
    for name in names:
        if name not in source.names:
            raise DataError(f"by names {name:.60}, which is not a column.{suggest_name(name, source.names)}")
    return names


def _list_covariance_columns(vcov: object, cluster: Any, source: Source) -> list[str]:
    """Return the columns of `source` that the arguments `vcov` and `cluster` read."""
    check_group_argument("cluster", cluster)
    texts = [cluster] if isinstance(cluster, str) else list(cluster or ())
    if isinstance(vcov, NeweyWest) and vcov.time is not None:
        texts.append(vcov.time)
    names = (
        name
        for text in texts
        for name in ([text] if text in source.names else list_variable_names(parse_expression(text.lstrip("~ "))))
    )
    return [name for name in names if name in source.names]


def _learn_groups(names: Sequence[str], source: Source) -> GroupEncoder:
    inputs = {name: source.prototypes[name] for name in names}
    if matrices := [name for name, prototype in inputs.items() if isinstance(prototype, Matrix)]:
        raise DataError(f"by must name columns of labels, but {matrices[0]} is a matrix.")
    learner = learn_crossed_levels({name: Expr(ColumnReference(name), (), inputs[name]) for name in names})
    with np.errstate(all="ignore"):
        levels = run_passes(learner, source.reduce, lambda expr, block: evaluate_expression(expr, block.columns))
    return GroupEncoder(inputs, levels)


def _count_group_rows(design: Design, source: Source, encoder: GroupEncoder) -> Codes:
    """Return each group's number of rows in the data and in the subset, with shape (2, groups)."""
    length = len(encoder.levels) + 1

    def count_rows(frame: ModelFrame) -> Codes:
        codes = encoder(frame.block) + 1
        subset_codes = codes if frame.in_subset is None else codes[frame.in_subset]
        return np.array([np.bincount(part, minlength=length) for part in (codes, subset_codes)])

    counts = FittingData(Design(design.terms, (), subset=design.subset), source).reduce(count_rows, operator.add)
    if design.na_action == "fail" and counts[1, 0]:
        raise DataError(
            f'by has missing values in {format_count(int(counts[1, 0]), "row")}, and na_action is "fail". '
            'Fill them in, or use na_action="omit".'
        )
    return counts[:, 1:]  # type: ignore[no-any-return]


def _build_group_frame(encoder: GroupEncoder) -> pd.DataFrame:
    """Return the values of the `by` columns for each group code."""
    parts = zip(encoder.inputs.items(), encoder.levels.levels, encoder.levels.decode_levels(), strict=True)
    return pd.DataFrame({name: _decode_column(prototype, levels, codes) for (name, prototype), levels, codes in parts})


def _decode_column(prototype: Value, levels: ColumnLevels, codes: Codes) -> pd.Series[Any]:
    if isinstance(prototype, Text | Factor):
        return to_series(replace(prototype, codes=codes, labels=levels.labels))
    numbers = with_remainders(levels.numbers, levels.remainders)[codes]
    if isinstance(prototype, Days | Logical):
        return to_series(replace(prototype, values=numbers))
    return to_series(numbers) if levels.remainders is not None or (numbers % 1).any() else pd.Series(numbers, dtype=int)


def _find_group_rows(encoder: GroupEncoder, codes: Codes, block: Block) -> Codes:
    return np.flatnonzero(np.isin(encoder(block), codes))


def _with_loaded_rows(model: FittedModel, block: Block | None) -> FittedModel:
    rows = model.get_fitting_data()
    assert isinstance(rows.source, SelectedRows)
    return model.with_fields(fitting_data=replace(rows, source=replace(rows.source, loaded=block)))


def _warn_if_redefined(model: FittedModel) -> None:
    if names := [model.design.names[index] for index in np.flatnonzero(find_redefined_coefficients(model))]:
        warn(f"Without that level, {format_list(names)} would have another meaning, so coef and tidy give NaN.")


def _warn_about_groups(failures: dict[Any, str], warnings: dict[Any, str]) -> None:
    """Emit one warning for all groups, with the first message of each kind."""
    sentences = [
        f"{format_count(len(messages), 'group')} {outcome} (see .{attribute}): {format_list([*map(repr, messages)])}. "
        f"For {next(iter(messages))!r}: {next(iter(messages.values()))}"
        for messages, outcome, attribute in (
            (failures, "could not be fitted", "failures"),
            (warnings, "had a warning", "warnings"),
        )
        if messages
    ]
    if sentences:
        warn("\n".join(sentences))
