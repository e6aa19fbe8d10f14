"""`step`: stepwise selection, which drops or adds one term at a time while the AIC decreases."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from transreg.covariance.selection import attach_covariance
from transreg.errors import TransregError, check_choice
from transreg.estimators.refit import refit_model
from transreg.formula import Terms, expand_terms, parse_formula
from transreg.inference.notes import format_fixed_parameter_notes
from transreg.inference.single_term_tests import ScopeArgument, check_terms_subset, parse_scope
from transreg.models.capabilities import Capability
from transreg.models.fit_statistics import check_penalty
from transreg.models.model import FittedModel, check_model
from transreg.printing import DocumentBlock, Grid, GridColumn, Lines, Table, format_numbers
from transreg.public import public
from transreg.submodels.marginality import find_margins
from transreg.submodels.refit_testers import RefitTester
from transreg.submodels.scope import SubmodelFactory, add_terms, get_term_keys, remove_terms, warn_about_submodel
from transreg.submodels.tester_selection import get_refit_tester

_AIC_TOLERANCE = 1e-7  # criteria closer than this are tied, and the earlier move is taken
_HEADERS = ("Step", "Df", "Deviance", "Resid. Df", "Resid. Dev", "AIC")


class StepwiseMove(NamedTuple):
    """One row of the search: its `move`, such as "- x", and the residual df, deviance (`rss`) and AIC after it."""

    move: str
    df_residual: int
    rss: float
    aic: float


@dataclass(frozen=True, repr=False)
class StepwisePath(Table):
    """The moves of a search, as in R's `step(m)$anova`."""

    stages: tuple[StepwiseMove, ...]
    notes: tuple[str, ...] = ()

    def to_frame(self) -> pd.DataFrame:
        moves, df, rss, aic = zip(*self.stages, strict=True)
        steps, changes = np.diff(df, prepend=np.nan), np.abs(np.diff(rss, prepend=np.nan))
        columns = moves, steps, np.where(steps == 0, 0, changes), df, rss, aic
        return pd.DataFrame(dict(zip(_HEADERS, columns, strict=True)), [str(index + 1) for index in range(len(moves))])

    def build_blocks(self) -> Sequence[DocumentBlock]:
        frame = self.to_frame()
        numeric_columns = (
            GridColumn(name, tuple(format_numbers(frame[name].to_numpy(float), 7, nan="NA"))) for name in _HEADERS[1:]
        )
        return Grid(tuple(frame.index), (GridColumn("Step", tuple(frame["Step"])), *numeric_columns)), Lines(self.notes)


@public
def step(
    model: FittedModel,
    scope: ScopeArgument | Mapping[str, ScopeArgument] | None = None,
    direction: str | None = None,
    k: float = 2,
    *,
    steps: int = 1000,
    trace: int = 0,
) -> FittedModel:
    """The model that R's stepwise search by AIC ends at. Its `.path` is the table of the moves.

    `scope` is the largest model as a formula, in which a dot stands for the model's terms, or a dict with `"lower"`
    and `"upper"` formulas. `direction` is "backward", "forward" or "both", which is the default when there is a scope.
    `k` is what each parameter costs: log(n) gives BIC. A term stays while another builds on it, as I(x^2) does on x,
    and every fit is to the same rows. `trace` is accepted for R's sake, but nothing is printed.

    >>> from transreg import datasets, lm
    >>> best = step(lm("mpg ~ wt + hp + drat + disp", datasets.load("mtcars")))
    >>> best.formula
    'mpg ~ wt + hp'
    >>> best.path
        Step Df   Deviance Resid. Df Resid. Dev      AIC
    1        NA         NA        27   182.8376 65.77159
    2 - disp  1  0.8443217        28   183.6819 63.91902
    3 - drat  1 11.3658680        29   195.0478 63.84027
    """
    check_model(model)
    direction = ("backward" if scope is None else "both") if direction is None else direction
    check_choice("direction", direction, ("both", "backward", "forward"))
    check_penalty(k)
    if not isinstance(steps, numbers.Integral) or steps < 0:
        raise TransregError(f"steps must be a whole number, 0 or more, not {steps!r:.60}.")
    if not isinstance(trace, numbers.Real):
        raise TransregError(f"trace must be a number, True or False, not {trace!r:.60}.")
    _require_refit_tester(model)
    if not -model.log_likelihood < math.inf:
        raise TransregError(
            f"step needs an AIC, and this {model.response_model.family.name} model has no likelihood. Use "
            'drop1(m, test="F"), or a family that has one, such as "negbin" for counts.'
        )
    stages, selected = _StepwiseSearch(model, *_parse_bounds(model, scope), direction, k).run_search(steps)
    # Model kind: least-squares submodels share the model's power and breakpoints, whereas a glm re-estimates theta.
    fixed_notes = format_fixed_parameter_notes(model) if model.has_capability(Capability.SUMS_OF_SQUARES) else ()
    if len(stages) == 1 and selected.counts.fitted == model.counts.fitted:
        selected = model
    elif fixed_notes:
        selected = refit_model(model, selected.spec)
    warn_about_submodel(selected)
    if selected.fitting_data is not None:
        selected = attach_covariance(selected)
    return selected.with_fields(
        spec=replace(selected.spec, chosen_by="step"), path=StepwisePath(tuple(stages), fixed_notes)
    ).with_search(model, scope=_strip_models(scope), direction=direction, k=k, steps=steps)


def _strip_models(scope: object) -> object:
    """Return `scope` with each model replaced by its formula, so that it holds no rows."""
    if isinstance(scope, Mapping):
        return {key: _strip_models(bound) for key, bound in scope.items()}
    return scope.formula if isinstance(scope, FittedModel) else scope


def _require_refit_tester(model: FittedModel) -> RefitTester:
    if (tester := get_refit_tester(model)) is None:
        raise TransregError(
            f"step does not apply to a model from {model.function_name}(). Use drop1() for tests of its terms."
        )
    return tester


def _parse_bounds(model: FittedModel, scope: object) -> tuple[Terms, Terms]:
    """Return the terms that cannot be dropped, and those that may be added."""
    terms = model.design.terms
    no_terms = terms.with_terms(())
    bounds = scope if isinstance(scope, Mapping) else {"upper": model if scope is None else scope}
    for key in bounds.keys() - {"lower", "upper"}:
        raise TransregError(f'the keys of a scope are "lower" and "upper", not {key!r:.60}.')
    lower, upper = (
        no_terms if bounds.get(key) is None else parse_scope(model, bounds[key]) for key in ("lower", "upper")
    )
    check_terms_subset(lower, terms, "the lower scope", "the model", " Start from a model that has it.")
    if upper is not no_terms:
        check_terms_subset(
            terms, upper, "the model", "the upper scope", ' Include the model with a dot, as in "~ . + z".'
        )
    return lower, upper


class _StepwiseSearch:
    """A greedy search between the terms of `lower` and of `upper`, at `penalty` per parameter."""

    def __init__(self, model: FittedModel, lower: Terms, upper: Terms, direction: str, penalty: float) -> None:
        self._model, self._penalty, self._can_drop = model, penalty, direction != "forward"
        self._upper = upper.with_terms(()) if direction == "backward" else upper
        self._submodels = SubmodelFactory(model, self._upper)
        self._lower_keys, self._upper_keys = set(get_term_keys(lower)), get_term_keys(self._upper)
        self._margins = find_margins(self._submodels.design)

    def run_search(self, max_steps: int) -> tuple[list[StepwiseMove], FittedModel]:
        """Return the stages of the search, and the model at which it ends."""
        first, current = self._fit_stage("", self._model.design.terms)
        if first.aic == -math.inf or current.statistics.dispersion == 0:
            raise TransregError("the fit is perfect, so its AIC is -Inf and cannot fall. Start from a smaller model.")
        stages = [first]
        while len(stages) <= max_steps and (move := self._find_best_move(current, stages[-1])) is not None:
            stage, candidate = self._fit_stage(*move)
            if stage.aic > stages[-1].aic + _AIC_TOLERANCE:  # dropping a term recoded another with more columns
                break
            stages.append(stage)
            current = candidate
        if len(stages) > 1:  # parsing the formula again gives the model its final text and variable order
            _, current = self._fit_stage("", expand_terms(parse_formula(current.design.terms.to_text())))
        return stages, current

    def _fit_stage(self, move: str, terms: Terms) -> tuple[StepwiseMove, FittedModel]:
        model = self._submodels.fit_design(self._submodels.build_design(terms))
        deviance = model.statistics.deviance
        residual_df = int(model.statistics.residual_df) - sum(
            label in terms.labels for label in self._model.breakpoint_terms
        )
        aic = _require_refit_tester(model).compute_aic(deviance, model.counts.positive - residual_df, self._penalty)
        return StepwiseMove(move, residual_df, deviance, float(aic)), model

    def _find_best_move(self, model: FittedModel, stage: StepwiseMove) -> tuple[str, Terms] | None:
        """Return the label and terms of the move with the lowest AIC, or None if no move lowers it."""
        if stage.aic == -math.inf:
            return None
        terms, upper, tester = model.design.terms, self._upper, _require_refit_tester(model)
        keys = get_term_keys(terms)
        present, required = set(keys), self._lower_keys.union(*(self._margins[key] for key in keys))
        droppable = [position for position, key in enumerate(keys) if self._can_drop and key not in required]
        addable = [
            position
            for position, key in enumerate(self._upper_keys)
            if key not in present and self._margins[key] <= present
        ]
        removals = tester.test_removal(droppable, None)
        df_changes = [-(row.df + self._model.breakpoint_terms.count(row.label)) for row in removals]
        if aliased := [position for position, df in zip(droppable, df_changes, strict=True) if not df]:
            return f"- {terms.labels[aliased[-1]]}", remove_terms(terms, aliased[-1:])  # as in R, these go first
        additions = tester.test_addition(self._submodels, upper, addable, None) if addable else []
        df_changes += [row.df + self._model.breakpoint_terms.count(row.label) for row in additions]
        deviances = [model.statistics.deviance, *(row.deviance for row in (*removals, *additions))]
        criteria = tester.compute_aic(deviances, [0, *df_changes], self._penalty)
        best = int(np.argmax(criteria <= criteria.min() + _AIC_TOLERANCE)) - 1
        if best < 0:
            return None
        if best < len(droppable):
            return f"- {terms.labels[droppable[best]]}", remove_terms(terms, [droppable[best]])
        position = addable[best - len(droppable)]
        return f"+ {upper.labels[position]}", add_terms(terms, upper, [position])
