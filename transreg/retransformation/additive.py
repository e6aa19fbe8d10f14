"""A penalised additive smoother of a sample of residuals, which shrinks to a constant where they show no pattern.

A numeric feature has two components: a line, and sines with the prior of a Brownian bridge. A factor has one, its
levels as random effects. Each component's variance comes from the fixed-point update of MacKay (1992), with its
effective degrees of freedom inflated so that a component with little evidence gets a variance of zero.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from transreg.columns import Floats

_MAX_KNOT_COUNT = 17
_ROWS_PER_KNOT = 10
_KNOT_TAIL = 0.01  # the share of rows beyond each outer knot, where a function is constant
_MAX_SINE_COUNT = 10
_MAX_COLUMN_COUNT = 160  # with many features, each gets fewer sines
_MAX_ERROR_RANK = 12  # directions of a function's sampling error that are kept
_SCORING_STEPS, _VARIANCE_STEPS = 5, 8
_MIN_EFFECTIVE_DF = 0.02  # a component with fewer is dropped
_MAX_RATIO = 6  # a residual is clipped at this multiple of its spread, so that one outlier cannot create a pattern
_DUPLICATE_TOLERANCE = 1e-9  # of 1 - |correlation|, below which two features are the same


class AdditiveTerm(NamedTuple):
    """A function of the feature `key`: `values` at `knots` joined by lines, or at each level if there are no knots."""

    key: int
    knots: Floats
    values: Floats  # shape (outputs, knots or levels)

    def evaluate(self, feature: Any, outputs: slice = slice(None)) -> Floats:
        """Return the `outputs` at each value of `feature`, of shape (outputs, rows)."""
        if not len(self.knots):
            return self.values[outputs].take(feature, axis=1)  # type: ignore[no-any-return]
        position = np.interp(feature, self.knots, np.arange(len(self.knots)))
        index = np.fmin(position, len(self.knots) - 2).astype(np.intp)
        values = self.values[outputs]
        result: Floats = np.diff(values).take(index, axis=1, mode="clip")
        result *= position - index
        result += values.take(index, axis=1, mode="clip")
        return result


class AdditiveFunction(NamedTuple):
    """`constant` plus `terms`. Output 0 is the value, and each other output is an independent error of unit size."""

    constant: Floats
    terms: tuple[AdditiveTerm, ...] = ()

    def evaluate(self, features: Mapping[int, Any], row_count: int, outputs: slice = slice(1)) -> Floats:
        """Return the `outputs` for `row_count` rows of `features`, of shape (outputs, rows)."""
        result = np.repeat(self.constant[outputs, None], row_count, axis=1)
        for term in self.terms:
            if features[term.key] is not None:  # a term is centred, so it is zero at an average absorbed level
                result += term.evaluate(features[term.key], outputs)
        return result


class SmoothFit(NamedTuple):
    """A `function`, its `fitted` values, and their first-order leave-one-out counterparts."""

    function: AdditiveFunction
    fitted: Floats
    held_out: Floats


class AdditiveSmoother:
    """The centred columns of `features`, by key. Those in `level_counts` are level codes, and the others numbers."""

    def __init__(self, features: Mapping[int, Any], level_counts: Mapping[int, int], row_count: int) -> None:
        sine_count = min(_MAX_SINE_COUNT, _MAX_COLUMN_COUNT // max(len(features), 1) - 1)
        self._terms: list[AdditiveTerm] = []
        blocks, components, lines = [np.empty((0, row_count))], list[int](), list[Floats]()
        line_columns: list[int] = []  # for a sine, the index of its line, and otherwise -1
        for key, feature in features.items():
            if key in level_counts:
                term = AdditiveTerm(key, np.empty(0), np.eye(level_counts[key]))
            elif (numeric_term := _build_numeric_term(key, feature, sine_count)) is None:
                continue
            else:
                term = numeric_term
            block = term.evaluate(feature)
            means = block.mean(axis=1, keepdims=True)
            block -= means
            first_component = components[-1] + 1 if components else 0
            if key in level_counts:
                components += [first_component] * len(block)
                line_columns += [-1] * len(block)
            else:
                line = block[0] / np.linalg.norm(block[0])
                if lines and abs(line @ lines[0]) > 1 - _DUPLICATE_TOLERANCE:  # as x is to the fit of y ~ x
                    continue
                lines.append(line)
                line_columns += [-1] + [len(components)] * (len(block) - 1)
                components += [first_component] + [first_component + 1] * (len(block) - 1)
            self._terms.append(term._replace(values=term.values - means))
            blocks.append(block)
        self._columns, self._components = np.vstack(blocks), np.array(components, np.intp)
        self._line_columns = np.array(line_columns, np.intp)
        self._gram = self._columns @ self._columns.T
        self._inflation = 1 + math.log(1 + len({*components}))  # more components need more evidence each

    def fit_log_spread(self, sizes: Floats) -> SmoothFit:
        """Return log E[`sizes`] by Fisher scoring of the gamma quasi-likelihood, whose weights are constant."""
        fitted, variances = np.full(len(sizes), math.log(sizes.mean())), self._get_initial_variances()
        for step in range(_SCORING_STEPS):
            if step < _SCORING_STEPS - 2:  # the first steps are far from the solution, so their selection is discarded
                variances = self._get_initial_variances()
            ratios = np.minimum(sizes * np.exp(-fitted), _MAX_RATIO)
            working = fitted + ratios - 1
            variances, coefficients, dispersion = self._solve(working, variances, self._inflation)
            fitted = working.mean() + coefficients @ self._columns
        return self._build_fit(working, variances, coefficients, dispersion)

    def fit_location(self, residuals: Floats) -> SmoothFit:
        """Return E[`residuals`], which have a spread of 1. The model has its own mean, so this needs more evidence."""
        working, variances = residuals.clip(-_MAX_RATIO, _MAX_RATIO), self._get_initial_variances()
        for _ in range(_SCORING_STEPS - 2):
            variances, coefficients, dispersion = self._solve(working, variances, 2 * self._inflation)
        return self._build_fit(working - working.mean(), variances, coefficients, dispersion)

    def _get_initial_variances(self) -> Floats:
        return np.ones(len(self._components))

    def _invert_penalised(self, variances: Floats) -> tuple[Any, Floats]:
        """Return the indices of the columns with a positive prior variance, and (X'X + diag(1 / variances))^-1."""
        active = np.flatnonzero(variances)
        return active, np.linalg.inv(self._gram[active[:, None], active] + np.diag(1 / variances[active]))

    def _solve(self, working: Floats, variances: Floats, inflation: float) -> tuple[Floats, Floats, float]:
        """Return updated prior `variances` of the columns, relative to the dispersion; coefficients; the dispersion."""
        centred, variances = working - working.mean(), variances.copy()
        products, total = self._columns @ centred, float(centred @ centred)
        for step in range(_VARIANCE_STEPS + 1):
            active, inverse = self._invert_penalised(variances)
            solution, column_df = inverse @ products[active], 1 - inverse.diagonal() / variances[active]
            explained = solution @ products[active] + solution**2 @ (1 / variances[active])
            dispersion = max(total - explained, 1e-6 * total, 1e-300) / max(len(working) - 1 - column_df.sum(), 1)
            if step == _VARIANCE_STEPS or not len(active):
                break
            components = self._components[active]
            df, squares = (np.bincount(components, values)[components] for values in (column_df, solution**2))
            # A clear trend is seldom exactly linear, so its curvature needs no extra evidence.
            line_df = np.bincount(active, column_df, len(variances) + 1)[self._line_columns[active]]
            inflations = inflation - (inflation - 1) * line_df**2
            updated = squares / (inflations * dispersion * np.maximum(df, _MIN_EFFECTIVE_DF))
            variances[active] = np.where((df > _MIN_EFFECTIVE_DF) & (updated > 1e-12), np.minimum(updated, 1e4), 0)
        coefficients = np.zeros(len(variances))
        coefficients[active] = solution
        return variances, coefficients, float(dispersion)

    def _build_fit(self, working: Floats, variances: Floats, coefficients: Floats, dispersion: float) -> SmoothFit:
        active, inverse = self._invert_penalised(variances)
        root = np.linalg.cholesky((inverse + inverse.T) / 2)
        whitened, fitted = root.T @ self._columns[active], working.mean() + coefficients @ self._columns
        leverages = np.minimum(np.einsum("ij,ij->j", whitened, whitened), 0.5)
        axes = np.linalg.eigh(root.T @ self._gram[active[:, None], active] @ root)[1][:, ::-1][:, :_MAX_ERROR_RANK]
        outputs = np.zeros((1 + axes.shape[1], len(variances)))
        outputs[0], outputs[1:, active] = coefficients, math.sqrt(dispersion) * (root @ axes).T
        blocks = np.split(outputs, np.cumsum([len(term.values) for term in self._terms], dtype=np.intp), axis=1)
        terms = tuple(
            term._replace(values=block @ term.values)
            for term, block in zip(self._terms, blocks, strict=False)
            if block.any()
        )
        function = AdditiveFunction(np.append(working.mean(), np.zeros(axes.shape[1])), terms)
        return SmoothFit(function, fitted, fitted - leverages / (1 - leverages) * (working - fitted))


def _build_numeric_term(key: int, feature: Floats, sine_count: int) -> AdditiveTerm | None:
    """Return a line and sines at knots near the quantiles of `feature`, or None if it is almost constant."""
    knot_count = min(max(len(feature) // _ROWS_PER_KNOT, 3), _MAX_KNOT_COUNT)
    quantiles = np.quantile(np.sort(feature), np.linspace(_KNOT_TAIL, 1 - _KNOT_TAIL, knot_count))
    width = quantiles[-1] - quantiles[0]
    if not width > 1e-10 * np.abs(quantiles).max():
        return None
    knots = quantiles[np.diff(quantiles, prepend=-np.inf) > 1e-8 * width]  # ties may differ by rounding error
    orders = np.arange(1, min(sine_count, len(knots) - 2) + 1)[:, None]
    sines = np.sin(orders * np.linspace(0, np.pi, len(knots))) / orders
    return AdditiveTerm(key, knots, np.vstack([(knots - knots[0]) / width, sines]))
