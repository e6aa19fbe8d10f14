"""Coordinate descent over the candidates, one predictor at a time. It uses only their R factor, and reads no rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from transreg.choose.suggest.candidates import RARE_COST, PredictorTransform
from transreg.choose.suggest.scope import SearchScope
from transreg.columns import Codes, Floats
from transreg.linalg.hinges import maximise_interval_gains
from transreg.linalg.residual_factor import compute_orthonormal_basis

_MIN_VARIANCE_FRACTION = 0.002  # the reduction in residual variance required of a parameter, at any row count
# The same for a rare power of the response and for an estimated one, whose coefficients are hard to explain.
_RARE_POWER_FRACTION, _ESTIMATED_POWER_FRACTION = 0.02, 0.05
_MIN_PENALTY = 4.0  # about the 5% point of chi-squared with 1 df, which log(n) is below for n < 55
_MIN_RSS_FRACTION = 1e-18  # a floor on RSS / total sum of squares, so that perfect fits tie
_MAX_SWEEPS = 6
_SMOOTH_VARIANCES = np.logspace(-1, 8, 28)  # of a smooth's leading component, relative to the errors


class PredictorChoice(NamedTuple):
    """An index into a predictor's candidates (0 is the current one), and that candidate's nonlinear parameter.

    That is a hinge's fractional index on its grid, or the variance of a smooth's coefficients relative to the errors.
    """

    candidate_index: int = 0
    parameter: float = 0.0


class ModelChoice(NamedTuple):
    """An index into the response candidates, and a choice for each predictor."""

    response_index: int
    predictor_choices: tuple[PredictorChoice, ...]

    def with_predictor_choice(self, position: int, pick: PredictorChoice) -> ModelChoice:
        return ModelChoice(
            self.response_index, (*self.predictor_choices[:position], pick, *self.predictor_choices[position + 1 :])
        )

    @property
    def key(self) -> tuple[int, ...]:
        """The candidate indices without their parameters. All zeros is the current model."""
        return self.response_index, *(pick.candidate_index for pick in self.predictor_choices)


def compute_parameter_penalty(row_count: int, predictor_count: int) -> float:
    """Return the penalty on -2 log L for one parameter: BIC's log(n), increased with the number of predictors."""
    return max(
        math.log(row_count) + math.log(max(predictor_count / 3, 1)), _MIN_PENALTY, _MIN_VARIANCE_FRACTION * row_count
    )


@dataclass(frozen=True, eq=False)
class CoordinateSearch:
    """Minimises the penalised deviance: -2 log L plus `parameter_penalty` for each parameter and unit of cost.

    A smooth is a random effect with one variance parameter, and L is the marginal likelihood (Wood 2017, section 5.8).
    """

    scope: SearchScope
    parameter_penalty: float
    allows_hinges: bool = True
    _deviances: dict[tuple[PredictorChoice, ...], Floats] = field(default_factory=dict)
    _evaluated: dict[tuple[int, tuple[PredictorChoice, ...]], list[tuple[Floats, Floats]]] = field(default_factory=dict)

    @property
    def start(self) -> ModelChoice:
        return ModelChoice(0, (PredictorChoice(),) * len(self.scope.predictors))

    @cached_property
    def ranked(self) -> list[ModelChoice]:
        """The best choice, then the best for each common response and each single-predictor change, in rank order."""
        common = [k for k, response in enumerate(self.scope.responses) if not k or response.cost < RARE_COST]
        totals = dict(
            self._run_descent(self.start._replace(response_index=index), fixes_response=True) for index in common
        )
        best, best_total = self._run_descent(min(totals, key=totals.__getitem__), fixes_response=False)
        if not self._can_fit(best):
            return CoordinateSearch(self.scope, self.parameter_penalty, allows_hinges=False).ranked
        totals[best] = best_total
        for position in range(len(best.predictor_choices)):
            for choice, total in self._iter_neighbours(best, position, fixes_response=True):
                totals.setdefault(choice, total)
        return _deduplicate_choices(sorted(filter(self._can_fit, totals), key=totals.__getitem__))

    def compute_deviance(self, choice: ModelChoice) -> float:
        """Return -2 log L of `choice`, up to a constant."""
        return float(self._compute_response_deviances(choice.predictor_choices)[choice.response_index])

    def list_candidates(self, choice: ModelChoice) -> list[PredictorTransform]:
        """Return the candidate that `choice` selects for each predictor."""
        pairs = zip(self.scope.predictors, choice.predictor_choices, strict=True)
        return [predictor.candidates[pick.candidate_index] for predictor, pick in pairs]

    def compute_smooth_df(self, position: int, pick: PredictorChoice) -> float:
        """Return the effective degrees of freedom of the smooth that `pick` selects for the predictor at `position`."""
        ratios = (
            pick.parameter * np.linalg.svdvals(self.scope.r[:, self.scope.added[position][pick.candidate_index]]) ** 2
        )
        return float(1 + np.sum(ratios / (1 + ratios)))

    def compute_penalised_deviance(self, choice: ModelChoice) -> float:
        return self.compute_deviance(choice) + float(
            self._compute_penalties(choice.predictor_choices)[choice.response_index]
        )

    def list_reverted_choices(self, choice: ModelChoice) -> dict[int | None, ModelChoice]:
        """Return `choice` with each change reverted in turn, keyed by predictor position, or None for the response."""
        reverted: dict[int | None, ModelChoice] = (
            {None: choice._replace(response_index=0)} if choice.response_index else {}
        )
        return reverted | {
            k: choice.with_predictor_choice(k, PredictorChoice())
            for k, pick in enumerate(choice.predictor_choices)
            if pick.candidate_index
        }

    def _can_fit(self, choice: ModelChoice) -> bool:
        """Return whether one estimator can fit `choice`. A gam cannot estimate a breakpoint."""
        candidates = self.list_candidates(choice)
        return not (any(c.is_hinge for c in candidates) and any(c.is_smooth for c in candidates))

    def _run_descent(self, choice: ModelChoice, fixes_response: bool) -> tuple[ModelChoice, float]:
        """Return a local optimum and its penalised deviance. The response is optimised too, unless `fixes_response`."""
        count, stable_steps = len(choice.predictor_choices), 0
        totals = self._compute_response_deviances(choice.predictor_choices)
        totals = totals + self._compute_penalties(choice.predictor_choices)
        choice = choice if fixes_response else choice._replace(response_index=int(totals.argmin()))
        best_total = float(totals[choice.response_index])
        for step in range(_MAX_SWEEPS * count):
            best, total = min(self._iter_neighbours(choice, step % count, fixes_response), key=lambda pair: pair[1])
            stable_steps = 1 if total < best_total - 0.05 else stable_steps + 1
            choice, best_total = (best, total) if total < best_total else (choice, best_total)
            if stable_steps == count:
                break
        return choice, best_total

    def _iter_neighbours(
        self, choice: ModelChoice, position: int, fixes_response: bool
    ) -> Iterator[tuple[ModelChoice, float]]:
        key = position, choice.with_predictor_choice(position, PredictorChoice()).predictor_choices
        if key not in self._evaluated:
            self._evaluated[key] = list(self._evaluate_candidates(choice, position))
        for candidate, (totals, parameters) in enumerate(self._evaluated[key]):
            response = choice.response_index if fixes_response else int(totals.argmin())
            neighbour = choice.with_predictor_choice(position, PredictorChoice(candidate, float(parameters[response])))
            yield neighbour._replace(response_index=response), float(totals[response])

    def _evaluate_candidates(self, choice: ModelChoice, position: int) -> Iterator[tuple[Floats, Floats]]:
        """For each candidate of predictor `position`, yield penalised deviances and parameters by response."""
        scope, response_count = self.scope, len(self.scope.responses)
        whitened, remainder, log_determinant = self._partial_out(choice.predictor_choices, scope.r, without=position)
        for index, candidate in enumerate(scope.predictors[position].candidates):
            picks, added = (
                choice.with_predictor_choice(position, PredictorChoice(index)).predictor_choices,
                scope.added[position][index],
            )
            term_columns = [
                self._get_term_columns(label, picks) for label, members in scope.terms.items() if position in members
            ]
            columns = np.concatenate(
                term_columns if candidate.is_hinge or candidate.is_smooth else [*term_columns, added]
            )
            basis = compute_orthonormal_basis(remainder[:, columns], scope.lengths[columns])
            residuals, gains, parameters = (
                _project_out(basis, remainder[:, -response_count:]),
                np.zeros(response_count),
                np.zeros(response_count),
            )
            extra_deviances = np.full(
                response_count, math.inf if candidate.is_hinge and not self.allows_hinges else 0.0
            )
            if candidate.is_hinge:
                hinges = _project_out(basis, remainder[:, added])
                gram, floor = hinges.T @ hinges, 1e-14 * scope.lengths[added] ** 2
                gain, blend = maximise_interval_gains(gram.diagonal(), gram.diagonal(1), residuals.T @ hinges, floor)
                gains, gap = gain.max(axis=1), gain.argmax(axis=1)
                parameters = gap + blend[np.arange(response_count), gap]
            elif candidate.is_smooth:
                gains, extra_deviances, parameters = self._fit_smooth(
                    whitened[:, added], _project_out(basis, remainder[:, added]), residuals
                )
            deviances = self._compute_deviances(residuals, gains) + log_determinant + extra_deviances
            yield deviances + self._compute_penalties(picks), parameters

    def _fit_smooth(self, columns: Floats, partialled: Floats, residuals: Floats) -> tuple[Floats, Floats, Floats]:
        """Return for each response the decrease in penalised RSS, log|I + v Z'Z|, and the variance v that is best.

        Z is `columns`. `partialled` and `residuals` are Z and the responses, less their fits on the unpenalised
        columns.
        """
        axes, lengths, _ = np.linalg.svd(partialled, full_matrices=False)
        squares = np.linalg.svdvals(columns) ** 2
        variances = _SMOOTH_VARIANCES[:, None] / (squares[0] or 1)
        gains = (1 - 1 / (1 + variances * lengths**2)) @ (axes.T @ residuals) ** 2
        log_determinants = np.log1p(variances * squares).sum(axis=1)
        best = (self._compute_deviances(residuals, gains) + log_determinants[:, None]).argmin(axis=0)
        return gains[best, np.arange(len(best))], log_determinants[best], variances[best, 0]

    def _get_term_columns(self, label: str, picks: tuple[PredictorChoice, ...]) -> Codes:
        scope = self.scope
        mains = (scope.predictors[k].candidates[picks[k].candidate_index].main.expression for k in scope.terms[label])
        return scope.blocks[label, *mains]

    def _partial_out(
        self, picks: tuple[PredictorChoice, ...], targets: Floats, without: int = -1
    ) -> tuple[Floats, Floats, float]:
        """Return V^(-1/2) `targets`, its residuals from the unpenalised columns of `picks`, and log|V|.

        V is the covariance that the smooths in `picks` imply. The predictor at index `without` is omitted.
        """
        scope = self.scope
        fixed = [
            scope.r[:, self._get_term_columns(label, picks)]
            for label, members in scope.terms.items()
            if without not in members
        ]
        random, log_determinant = [], 0.0
        for position, (predictor, pick) in enumerate(zip(scope.predictors, picks, strict=True)):
            candidate, added = (
                predictor.candidates[pick.candidate_index],
                scope.r[:, scope.added[position][pick.candidate_index]],
            )
            if position == without:
                continue
            if candidate.is_smooth:
                random.append(added * math.sqrt(pick.parameter))
            elif candidate.is_hinge:
                fixed.append(added @ np.maximum(1 - np.abs(np.arange(added.shape[1]) - pick.parameter), 0)[:, None])
            else:
                fixed.append(added)
        columns = np.hstack([scope.r[:, :0], *fixed])
        if random:
            axes, lengths, _ = np.linalg.svd(np.hstack(random), full_matrices=False)
            shrunk_axes, log_determinant = axes * (1 - (1 + lengths**2) ** -0.5), float(np.log1p(lengths**2).sum())
            columns, targets = (part - shrunk_axes @ (axes.T @ part) for part in (columns, targets))
        basis = compute_orthonormal_basis(columns, np.linalg.norm(columns, axis=0))
        return targets, _project_out(basis, targets), log_determinant

    def _compute_response_deviances(self, picks: tuple[PredictorChoice, ...]) -> Floats:
        if picks not in self._deviances:
            _, residuals, log_determinant = self._partial_out(picks, self._responses)
            self._deviances[picks] = self._compute_deviances(residuals) + log_determinant
        return self._deviances[picks]

    def _compute_deviances(self, residuals: Floats, gains: Any = 0.0) -> Floats:
        """Return n log RSS - 2 log Jacobian for each response, or the RSS if the dispersion is known to be 1."""
        lengths = np.maximum(self.scope.lengths[-len(self.scope.responses) :], 1e-300)
        rss_fractions = np.maximum(
            ((residuals / lengths) ** 2).sum(axis=0) - gains / lengths / lengths, _MIN_RSS_FRACTION
        )
        if self.scope.has_unit_dispersion:
            return rss_fractions * lengths**2  # type: ignore[no-any-return]
        return self.scope.row_count * (np.log(rss_fractions) + 2 * np.log(lengths)) - 2 * self.scope.log_jacobians  # type: ignore[no-any-return]

    def _compute_penalties(self, picks: tuple[PredictorChoice, ...]) -> Floats:
        """Return the penalty on parameters and costs plus AICc's small-sample correction, for each response."""
        scope, (costs, estimated) = self.scope, self._response_costs
        parameters = (
            scope.fixed_parameter_count
            + estimated
            + sum(len(self._get_term_columns(label, picks)) for label in scope.terms)
        )
        for predictor, added, pick in zip(scope.predictors, scope.added, picks, strict=True):
            candidate = predictor.candidates[pick.candidate_index]
            parameters = parameters + (
                2 if candidate.is_hinge else 1 if candidate.is_smooth else len(added[pick.candidate_index])
            )
            costs = costs + candidate.cost
        correction = 2 * parameters * (parameters + 1) / np.maximum(scope.row_count - parameters - 1, 1e-6)
        return self.parameter_penalty * (parameters + costs) + correction  # type: ignore[no-any-return]

    @cached_property
    def _responses(self) -> Floats:
        return self.scope.r[:, -len(self.scope.responses) :]

    @cached_property
    def _response_costs(self) -> Floats:
        costs, estimated = np.array([(response.cost, response.parameter_count) for response in self.scope.responses]).T
        fractions = np.where(
            (costs > 0) & (estimated > 0),
            _ESTIMATED_POWER_FRACTION,
            np.where(costs >= RARE_COST, _RARE_POWER_FRACTION, 0),
        )
        return np.array([costs + fractions * self.scope.row_count / self.parameter_penalty, estimated])


def _project_out(basis: Floats, columns: Floats) -> Floats:
    return columns - basis @ (basis.T @ columns)  # type: ignore[no-any-return]


def _deduplicate_choices(choices: list[ModelChoice]) -> list[ModelChoice]:
    by_key: dict[tuple[int, ...], ModelChoice] = {}
    for choice in choices:
        by_key.setdefault(choice.key, choice)
    return list(by_key.values())
