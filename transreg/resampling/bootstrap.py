"""`bootstrap`: standard errors and BCa intervals for any statistic of a model, by resampling rows or clusters.

The intervals are those of Efron (1987), "Better bootstrap confidence intervals". For clusters they are expanded as
in Hesterberg (2015), "What teachers should know about the bootstrap", or they would be too narrow with few clusters.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from transreg.columns import Codes, Floats
from transreg.errors import DataError, TransregError, capture_warnings, format_count, format_list, warn
from transreg.estimators.linear.stacked import MAX_STACK_VALUES, estimate_resamples
from transreg.estimators.refit import refit_model
from transreg.estimators.shared_design import bind_attached_arguments
from transreg.linalg.distributions import check_level, compute_t_critical_value
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_spec import NeweyWest
from transreg.models.capabilities import Capability
from transreg.models.fit_statistics import coef
from transreg.models.grouped import find_redefined_coefficients, get_comparable_estimates
from transreg.models.model import FittedModel, check_model
from transreg.passes.hashing import Hashes, hash_rows
from transreg.passes.threads import serial_blas
from transreg.printing import DocumentBlock, FrameTable, Lines, Table
from transreg.public import public
from transreg.resampling.cluster_df import compute_bootstrap_df
from transreg.resampling.units import FittedRows, Units, check_integer, learn_units
from transreg.sources import Block, Source
from transreg.sources.derived import RowSelection, SelectedRows, SharedState, load_if_small

_JACKKNIFE_GROUPS = 100  # more units are deleted in groups, which adds an error of about 0.4 / 100 to the acceleration
_SEGMENT_UNITS = 2**14  # the frequencies of each segment of units come from their own random stream
_TIE_RTOL = 1e-11  # a resample that repeats the data differs from the estimate by rounding error
_LINE_WIDTH = 100


@dataclass(frozen=True, eq=False, repr=False)
class BootstrapResult(Table):
    """The result of `bootstrap`. `draws` has a row for each resample that could be fitted, and `failures` counts the
    rest.
    """

    frame: pd.DataFrame
    draws: pd.DataFrame
    failures: int
    heading: str
    notes: tuple[str, ...]

    def to_frame(self) -> pd.DataFrame:
        return self.frame.copy()

    def build_blocks(self) -> Sequence[DocumentBlock]:
        return *FrameTable((self.heading, ""), self.frame).build_blocks(), Lines(
            ("", *self.notes) if self.notes else (), width=_LINE_WIDTH
        )


@dataclass(frozen=True, eq=False)
class _Resampler:
    """How many times each row occurs in each replicate: `repeats` resamples, followed by the jackknife samples.

    The units are numbered by `cluster_keys` or, for single rows, by their position among the fitted rows.
    """

    units: Units
    unit_count: int
    cluster_keys: Hashes | None
    excluded_positions: Codes  # of the rows that the model does not use
    repeats: int
    seed: int

    @property
    def jackknife_count(self) -> int:
        return min(self.unit_count, _JACKKNIFE_GROUPS)

    def iter_frequencies(self, replicates: Sequence[int], block: Block) -> Iterator[Codes]:
        """Yield the frequency of each row of `block` in each of `replicates`."""
        first, last = np.searchsorted(self.excluded_positions, [block.start, block.start + block.size])
        rows = np.delete(np.arange(block.size), self.excluded_positions[first:last] - block.start)
        if self.cluster_keys is None:
            units = np.arange(len(rows)) + (block.start - first)
        else:
            units = np.searchsorted(self.cluster_keys, self.units.compute_keys(block)[rows])
        low, high = (int(units.min()), int(units.max())) if len(units) else (0, 0)
        segments = range(low // _SEGMENT_UNITS, high // _SEGMENT_UNITS + 1)
        offsets, streams = units - segments.start * _SEGMENT_UNITS, _RandomStreams(self.seed)
        for replicate in replicates:
            frequencies = np.zeros(block.size, np.intp)
            if replicate < self.repeats:
                frequencies[rows] = self._draw_frequencies(streams, replicate, segments)[offsets]
            else:  # hashing keeps a periodic pattern in the rows from falling into one group
                groups = units if self.unit_count <= _JACKKNIFE_GROUPS else hash_rows([units]) % _JACKKNIFE_GROUPS
                frequencies[rows] = groups != replicate - self.repeats
            yield frequencies

    def get_indices(self, replicate: int, block: Block) -> Codes:
        """Return the index of each row of `block`, repeated as often as it occurs in `replicate`."""
        return np.arange(block.size).repeat(next(self.iter_frequencies([replicate], block)))

    def _draw_frequencies(self, streams: _RandomStreams, replicate: int, segments: range) -> Codes:
        """Return the part for `segments` of one multinomial draw over all units, without drawing the other parts."""
        totals = sizes = self._segment_sizes
        if len(sizes) > 1:
            totals = (
                streams.get_generator(replicate, 0)
                .multinomial(self.unit_count, np.divide(sizes, self.unit_count))
                .tolist()
            )
        parts = []
        for segment in segments:
            drawn = streams.get_generator(replicate, segment + 1).integers(sizes[segment], size=totals[segment])
            parts.append(np.bincount(drawn, minlength=sizes[segment]))
        return np.concatenate(parts)

    @cached_property
    def _segment_sizes(self) -> list[int]:
        return [min(_SEGMENT_UNITS, self.unit_count - start) for start in range(0, self.unit_count, _SEGMENT_UNITS)]


class _RandomStreams:
    """Independent streams from one counter-based generator (Salmon et al. 2011). It is not thread-safe."""

    def __init__(self, seed: int) -> None:
        self._generator = np.random.Generator(np.random.Philox(seed))
        self._state: Any = self._generator.bit_generator.state

    def get_generator(self, replicate: int, stream: int) -> np.random.Generator:
        """Return the generator at the start of `stream` of `replicate`, which is far cheaper than seeding a new one."""
        self._state["state"]["counter"][2:] = stream, replicate
        self._generator.bit_generator.state = self._state
        return self._generator


@public
def bootstrap(
    model: FittedModel,
    statistic: Callable[[FittedModel], Any] = coef,
    *,
    repeats: int = 2000,
    cluster: object = None,
    level: float = 0.95,
    seed: int = 0,
) -> BootstrapResult:
    """Resample the fitted rows `repeats` times, and return standard errors and BCa intervals for `statistic`.

    `statistic` maps a model to a number, an array, a dict or a Series. The result's `.draws` has its value in each
    resample, and `.failures` counts the resamples that could not be fitted. Whole clusters are resampled if the model
    has clusters or random groups, or if `cluster` names some. `cluster=False` resamples rows.

    Powers, breakpoints and smoothness are estimated again. Knots, centres and levels stay those of the model, so that
    each coefficient keeps its meaning. The bases of smooths are learned again, so their coefficients are omitted.

    >>> from transreg import datasets, lm
    >>> result = bootstrap(lm("dist ~ speed", datasets.load("cars")))
    >>> result.to_frame().loc["speed", ["estimate", "std_error"]].round(1).tolist(), result.draws.shape
    ([3.9, 0.4], (2000, 2))
    """
    check_model(model)
    check_integer("repeats", repeats, 2)
    check_integer("seed", seed, 0)
    check_level(level)
    if not callable(statistic):
        raise TransregError(f"statistic must be a function of a model, such as coef, not {statistic!r:.60}.")
    if isinstance(model.spec.vcov, NeweyWest) and (cluster is None or cluster is False):
        raise TransregError(
            "the model has newey_west errors, and resampling the rows of a time series would destroy their serial "
            "correlation. Use confint() or delta_method(), or pass cluster= for blocks of time that are independent."
        )
    units, nested, source = learn_units([model], model.get_fitting_data().source, "cluster", cluster)
    estimate = coef(model).iloc[model.parametric_columns] if statistic is coef else _to_series(statistic(model))
    source = load_if_small(source, model.counts.total)
    resampler = _build_resampler(model, units, source, int(repeats), int(seed))
    with serial_blas:
        values, coefficient_values, failures = _run_replicates(
            model, statistic, estimate.index, resampler, nested, source
        )
    failures = {replicate: reason for replicate, reason in failures.items() if replicate < repeats}
    if len(failures) > repeats - 2:
        raise DataError(
            f"{len(failures):,} of the {repeats:,} resamples failed. In the first: {failures[min(failures)]}"
        )
    draws = pd.DataFrame(values[:repeats], columns=estimate.index).drop(list(failures))
    df: Floats | float = np.inf
    if units.variables:
        linearisation = None if statistic is coef else (coefficient_values[draws.index], draws.to_numpy())
        df = compute_bootstrap_df(model, cluster, resampler.unit_count, linearisation)
    critical_values = np.broadcast_to(_compute_critical_values(level, df), len(estimate))
    columns = [*map(_summarise_draws, estimate, values[:repeats].T, values[repeats:].T, critical_values, strict=True)]
    frame = pd.DataFrame(columns, estimate.index, ["estimate", "std_error", "conf_low", "conf_high", "is_extreme"])
    notes = tuple(_iter_problem_notes(frame, draws, failures))
    if notes:
        warn(" ".join(notes))
    unit_text = f"{format_count(resampler.unit_count, 'cluster')} of {units.label}" if units.variables else None
    heading = (
        f"Bootstrap of {unit_text or format_count(resampler.unit_count, 'row')}: {repeats:,} resamples, "
        f"{100 * level:g}% BCa intervals"
    )
    if model.spec.chosen_by is not None:
        notes += (f"The search by {model.spec.chosen_by} was not repeated, so the intervals are too narrow.",)
    return BootstrapResult(frame.drop(columns="is_extreme"), draws, len(failures), heading, notes)


def _build_resampler(model: FittedModel, units: Units, source: Source, repeats: int, seed: int) -> _Resampler:
    fitted, excluded = FittedRows.from_models([model]), np.zeros(0, np.intp)
    if fitted.designs:
        excluded = source.reduce(lambda block: block.start + np.flatnonzero(~fitted(block)), np.append)
    keys = units.list_keys(source, fitted) if units.variables else None
    unit_count = model.counts.positive if keys is None else len(keys)
    if unit_count < 2:
        raise DataError(f"bootstrap needs at least 2 {'rows' if keys is None else 'clusters'}, but there is 1.")
    return _Resampler(units, unit_count, keys, excluded, repeats, seed)


def _run_replicates(
    model: FittedModel,
    statistic: Callable[[FittedModel], Any],
    labels: pd.Index[Any],
    resampler: _Resampler,
    nested: Sequence[Units],
    source: Source,
) -> tuple[Floats, Floats, dict[int, str]]:
    """Return the statistic, shape (replicates, labels), the coefficients of each refit, and each failure's reason."""
    values = np.full((resampler.repeats + resampler.jackknife_count, len(labels)), np.nan)
    coefficients = np.full((len(values), len(model.design.names[model.parametric_columns])), np.nan)
    is_pending = np.ones(len(values), bool)
    is_least_squares = model.has_capability(Capability.SUMS_OF_SQUARES) and not model.list_auxiliary_parameters()
    if statistic is coef and is_least_squares and model.is_estimable.all() and not model.design.absorbed:
        rows = FittingData(model.design, source)  # a resample is a set of frequency weights on the same columns
        for batch in map(
            list, batched(range(len(values)), MAX_STACK_VALUES // (len(labels) + 1) ** 2 or 1, strict=False)
        ):
            solution = estimate_resamples(rows, model.basis, partial(resampler.iter_frequencies, batch))
            values[batch], is_pending[batch] = solution.coefficients, ~solution.is_regular
    # Each copy of a drawn group is a new group, which matters to a variance component or a bias correction.
    group_columns = model.design.inputs.keys() - replace(model.design, absorbed=(), random=()).inputs.keys()
    relabelled = tuple(name for units in nested for name in units.columns if name in group_columns)
    spec, shared, failures = bind_attached_arguments(model.spec, model.design), SharedState(source), {}
    for replicate in np.flatnonzero(is_pending).tolist():
        selection = RowSelection(partial(resampler.get_indices, replicate), resampler.units.columns, True, relabelled)
        try:
            with capture_warnings():
                refit = refit_model(model, spec, SelectedRows(source, selection, shared))
                values[replicate] = _evaluate_statistic(statistic, refit, model, labels)
                if len(estimates := refit.estimates[refit.parametric_columns]) == coefficients.shape[1]:
                    coefficients[replicate] = estimates
        except TransregError as error:
            values[replicate], failures[replicate] = np.nan, str(error)
    return values, coefficients, failures


def _evaluate_statistic(
    statistic: Callable[[FittedModel], Any], refit: FittedModel, model: FittedModel, labels: pd.Index[Any]
) -> Floats:
    """Return `statistic(refit)` in the order of `labels`. Raise `DataError` if it is not comparable with `model`'s."""
    if statistic is coef:
        result = pd.Series(get_comparable_estimates(refit), refit.design.names).iloc[refit.parametric_columns]
    elif refit.is_estimable.sum() < model.is_estimable.sum() and find_redefined_coefficients(refit).any():
        raise DataError("the resample lacks a level of a factor, which changes the meaning of other coefficients.")
    else:
        result = _to_series(statistic(refit))
    if model.breakpoint_terms:  # the label of a hinge contains its estimated breakpoint
        result = result.rename(dict(zip(refit.breakpoint_terms, model.breakpoint_terms, strict=False)))
    if result.index.equals(labels):
        return result.to_numpy()  # type: ignore[return-value]
    if not (result.index.is_unique and len(result) == len(labels) and labels.isin(result.index).all()):
        raise DataError(f"statistic returned {format_list([*result.index])}, and not {format_list([*labels])}.")
    return result[labels].to_numpy()  # type: ignore[return-value]


def _to_series(result: Any) -> pd.Series[float]:
    """Return the `result` of a statistic as labelled numbers. The cells of a frame are labelled by row and column."""
    if isinstance(result, Table):
        result = result.to_frame()
    if isinstance(result, pd.DataFrame):
        result = result.select_dtypes("number").stack()
    try:
        series = pd.Series(result if isinstance(result, pd.Series | dict) else np.ravel(result), dtype=float)
    except TypeError, ValueError:
        series = pd.Series()
    if result is None or series.empty:
        raise TransregError(f"statistic must return numbers, but returned {result!r:.60}.")
    return series


def _compute_critical_values(level: float, df: Floats | float) -> Floats:
    """Return the expanded normal quantiles t sqrt(n / (n - 1)) for n = `df` + 1 clusters, or NaN if n is too small.

    All n clusters lie on one side of the truth with probability 2^(1 - n), and then so does every resample.
    """
    expanded = compute_t_critical_value(level, df) * np.sqrt(1 + 1 / df)
    return np.where(0.5**df <= 1 - level, expanded, np.nan)


def _summarise_draws(estimate: float, draws: Floats, jackknife: Floats, critical_value: float) -> tuple[float, ...]:
    """Return `estimate`, its standard error, its BCa limits, and whether a limit lies beyond the draws.

    With z0 = Phi^-1(share of draws below the estimate) and the acceleration a = sum(d^3) / (6 sum(d^2)^1.5), where d
    is the jackknife's mean minus each value, the limits are the quantiles Phi(z0 + (z0 + z) / (1 - a (z0 + z))),
    for z = +-`critical_value`.
    """
    draws, jackknife = draws[~np.isnan(draws)], jackknife[np.isfinite(jackknife)]
    if len(draws) < 2 or not np.isfinite(estimate):
        return estimate, np.nan, np.nan, np.nan, False
    is_finite = np.isfinite(draws).all()  # a separated resample has an infinite coefficient
    std_error = draws.std(ddof=1) if is_finite else np.inf
    if np.isnan(critical_value):
        return estimate, std_error, np.nan, np.nan, False
    deviations = jackknife.mean() - jackknife if len(jackknife) else jackknife
    norm = np.linalg.norm(deviations)
    acceleration = np.sum((deviations / norm) ** 3) / 6 if norm else 0.0
    share_below = np.where(np.isclose(draws, estimate, _TIE_RTOL, 0), 0.5, draws < estimate).mean()
    bias = special.ndtri(np.clip(share_below, 0.5 / len(draws), 1 - 0.5 / len(draws)))
    shifted = bias + np.array([-critical_value, critical_value])
    probabilities = special.ndtr(bias + shifted / np.maximum(1 - acceleration * shifted, np.finfo(float).eps))
    limits = np.quantile(draws, probabilities, method="weibull" if is_finite else "inverted_cdf")
    is_extreme = min(probabilities[0], 1 - probabilities[1]) * (len(draws) + 1) < 1
    return estimate, std_error, *limits, is_extreme


def _iter_problem_notes(frame: pd.DataFrame, draws: pd.DataFrame, failures: dict[int, str]) -> Iterator[str]:
    if failures:
        yield (
            f"{format_count(len(failures), 'resample')} failed and had to be left out. In the first: "
            f"{failures[min(failures)]}"
        )
    missing_counts = draws.isna().sum()[frame["estimate"].notna().to_numpy()]
    if len(incomplete := missing_counts[missing_counts > 0]):
        yield (
            f"{format_list([*incomplete.index])} had no value in up to {format_count(incomplete.max(), 'resample')}, "
            "as when a rare level is not drawn. The results use the others."
        )
    if len(undecided := frame.index[frame["std_error"].notna() & frame["conf_low"].isna()]):
        yield (
            f"Too few clusters determine {format_list([*undecided])} for a bootstrap interval at this level. "
            "Use confint() or delta_method() with cluster=."
        )
    if len(extreme := frame.index[frame["is_extreme"].astype(bool)]):
        yield f"A limit for {format_list([*extreme])} is the most extreme draw, so it is unreliable. Increase repeats."
