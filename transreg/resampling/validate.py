"""`validate`: scores of models on rows that they were not fitted to."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from transreg.choose.suggest.suggest import suggest
from transreg.columns import Floats, Value
from transreg.errors import DataError, TransregError, capture_warnings, warn
from transreg.estimators.refit import refit_model
from transreg.estimators.shared_design import bind_attached_arguments
from transreg.inference.step import step
from transreg.linalg.distributions import check_level
from transreg.matrix.conform import open_new_data
from transreg.models.model import FittedModel, check_model
from transreg.passes.hashing import HASH_MODULUS, compute_digest
from transreg.printing import DocumentBlock, FrameTable, Lines, Table
from transreg.public import public
from transreg.resampling.folds import Folds, learn_folds
from transreg.resampling.held_out import HeldOutPredictor, ObservedResponse
from transreg.resampling.scores import ScoreSums, merge_score_sums, summarise_predictions
from transreg.resampling.units import FittedRows, Units, check_integer
from transreg.sources import Block, Source, open_source
from transreg.sources.derived import iter_rows_by_code
from transreg.sources.source import RowErrors, merge_row_errors

_DEFAULT_FOLDS = 10
_LINE_WIDTH = 100
_MAX_FORMULA_WIDTH = 60
_UNSCORED_KEY = "unscored", ""


@dataclass(frozen=True, eq=False, repr=False)
class Validation(Table):
    """The result of `validate`. `unscored_rows` counts the held-out rows that some model could not predict.

    `points` has each model's predicted and observed values for `plot`, with shape (2, points): deciles if `is_binary`,
    and otherwise a sample of rows, which a pickle omits.
    """

    frame: pd.DataFrame
    unscored_rows: int
    response_name: str
    heading: str
    notes: tuple[str, ...]
    is_binary: bool
    points: tuple[Floats, ...] | None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"points": self.points if self.is_binary else None}

    def to_frame(self) -> pd.DataFrame:
        return self.frame.copy()

    def build_blocks(self) -> Sequence[DocumentBlock]:
        printed = self.frame.dropna(axis=1, how="all")
        printed["formula"] = [
            text if len(text) <= _MAX_FORMULA_WIDTH else f"{text[: _MAX_FORMULA_WIDTH - 4]} ..."
            for text in printed["formula"]
        ]
        return *FrameTable((self.heading, ""), printed).build_blocks(), Lines(("", *self.notes), width=_LINE_WIDTH)


class _BlockScores(NamedTuple):
    sums: tuple[ScoreSums, ...]
    unscored: RowErrors
    has_fractions: bool  # whether some observed value is neither 0 nor 1


@public
def validate(
    *models: FittedModel,
    newdata: object = None,
    folds: int = _DEFAULT_FOLDS,
    groups: object = None,
    level: float = 0.9,
    seed: int = 0,
) -> Validation:
    """Score `models` on the rows of `newdata` or, without it, by cross-validation in `folds` folds.

    `rmse`, `mae` and `r_squared` score the predicted mean, in the response's own units. `coverage` and `width` describe
    the default prediction interval at `level`. A binary response also has `log_loss`, `brier` and `auc`. All models
    have the same folds and are scored on the same rows.

    Each fold repeats the whole fit, with its knots, powers, breakpoints, smoothness, and any search by `step` or
    `suggest`. A cluster or random group stays in one fold. `groups` names other clusters, or is False for none. A model
    with `newey_west` errors is validated forward in time.

    >>> from transreg import datasets, lm
    >>> cars = datasets.load("cars")
    >>> scores = validate(lm("dist ~ speed", cars), lm("dist ~ poly(speed, 2)", cars), folds=50).to_frame()
    >>> scores[["formula", "rows", "rmse"]].round(2)
                     formula  rows   rmse
    1           dist ~ speed    50  15.70
    2  dist ~ poly(speed, 2)    50  15.59
    """
    _check_arguments(models, newdata, folds, groups, level, seed)
    failures: dict[int, str] = {}
    if newdata is None:
        plan, source = learn_folds(models, _find_common_source(models), int(folds), groups, int(seed))
        predictors, failures = _fit_folds(models, source, plan, level)
    else:
        plan, source = (
            Folds(1, lambda block: np.zeros(block.size, np.intp), (), "Validation on new data"),
            open_source(newdata),
        )
        predictors = {0: [HeldOutPredictor.from_model(model, source, level) for model in models]}
    responses = [ObservedResponse.from_model(model, source) for model in models]
    inputs: dict[str, Value] = {name: value for response in responses for name, value in response.design.inputs.items()}
    inputs |= {
        name: value for fits in predictors.values() for fit in fits for name, value in fit.function.inputs.items()
    }
    if newdata is None:
        source, fitted = source.select(tuple({**source.prototypes, **inputs})), FittedRows.from_models(models)
    else:
        source, fitted = open_new_data(source, inputs), FittedRows(())
    scores = source.reduce(_BlockScorer(plan, predictors, responses, fitted), _merge_block_scores)
    if not scores.sums[0].row_count:
        raise DataError(
            "no held-out row could be scored: each lacks a value, or has a level that its fit has not seen. "
            + ("" if newdata is not None else "If the clusters are also a term, pass groups=False to split them.")
        )
    problems = tuple(_iter_problem_notes(models, plan, scores, failures, newdata is None))
    if problems:
        warn(" ".join(problems))
    is_binary = any(response.is_binomial for response in responses) and not scores.has_fractions
    sums = [part if is_binary else part._replace(histogram=None) for part in scores.sums]
    rows = [{"formula": model.formula, **part.compute_scores()} for model, part in zip(models, sums, strict=True)]
    frame = pd.DataFrame(rows, [str(number + 1) for number in range(len(models))])
    name, unscored = responses[0].label, scores.unscored.get(_UNSCORED_KEY)
    notes = (*_iter_method_notes(models, predictors, frame, name, level, newdata is None), *problems)
    points = tuple(part.sample if part.histogram is None else part.histogram.compute_calibration() for part in sums)
    return Validation(frame, unscored.row_count if unscored else 0, name, plan.description, notes, is_binary, points)


def _check_arguments(
    models: Sequence[FittedModel], newdata: object, folds: int, groups: object, level: float, seed: int
) -> None:
    if not models or isinstance(models[0], list | tuple):
        raise TransregError("validate takes one or more models. For a list, write validate(*models).")
    check_model(models[0])
    for model in models[1:]:
        if not isinstance(model, FittedModel):
            raise TransregError(
                f"validate takes models, but was given {type(model).__name__}. Pass data by keyword, as newdata=."
            )
    check_integer("folds", folds, 2)
    check_integer("seed", seed, 0)
    check_level(level)
    if newdata is not None and (folds != _DEFAULT_FOLDS or groups is not None):
        raise TransregError("folds and groups are for cross-validation, which newdata replaces. Pass only one of them.")


def _find_common_source(models: Sequence[FittedModel]) -> Source:
    """Return a source with the columns of all `models`. Raise `DataError` unless each was fitted to those values."""
    sources = [model.get_fitting_data().source for model in models]
    if len(sources) == 1:
        return sources[0]
    names = tuple({name: None for source in sources for name in source.prototypes})

    def compute_digests(source: Source, selections: Sequence[Sequence[str]]) -> list[int]:
        def digest_block(block: Block) -> Any:
            positions = np.arange(block.start, block.start + block.size)
            return np.array(
                [compute_digest([positions, *map(block.columns.__getitem__, part)]) for part in selections], object
            )

        return [digest % HASH_MODULUS for digest in source.reduce(digest_block, operator.add)]

    selections = [tuple(source.prototypes) for source in sources]
    if (common := next((source for source in sources if set(source.names) >= set(names)), None)) is not None:
        expected = [compute_digests(source, [part])[0] for source, part in zip(sources, selections, strict=True)]
        if compute_digests(common := common.select(names), selections) == expected:
            return common
    raise DataError(
        "the models must be fitted to the same data to share folds. Fit them to one frame or file, with any weights "
        "or subset as its columns, or score them on newdata=."
    )


def _fit_folds(
    models: Sequence[FittedModel], source: Source, plan: Folds, level: float
) -> tuple[dict[int, list[HeldOutPredictor]], dict[int, str]]:
    """Return each model's predictor for each fold, and the reason for each fold in which a fit failed."""
    predictors, failures = {}, {}
    for fold in range(plan.count):
        training = plan.select_training_rows(source, fold)
        try:
            with capture_warnings():
                predictors[fold] = [
                    HeldOutPredictor.from_model(_repeat_fit(model, training), source, level) for model in models
                ]
        except TransregError as error:
            failures[fold] = str(error)
    if not predictors:
        raise DataError(f"no fold could be fitted. In the first: {failures[0]}")
    return predictors, failures


def _repeat_fit(model: FittedModel, source: Source) -> FittedModel:
    """Return the model that the calls which produced `model` give on `source`, including each recorded search."""
    if model.search is None:
        return refit_model(model, bind_attached_arguments(model.spec, model.design), source)
    start = _repeat_fit(model.search.start, source)
    arguments = model.search.arguments
    selected = step(start, **arguments) if model.spec.chosen_by == "step" else suggest(start, **arguments).best
    if (selected.spec.vcov, selected.spec.cluster) == (model.spec.vcov, model.spec.cluster):
        return selected
    return replace(selected, spec=replace(selected.spec, vcov=model.spec.vcov, cluster=model.spec.cluster))


@dataclass(frozen=True, eq=False)
class _BlockScorer:
    """Scores the rows of a block that are `fitted`, have a response, and get a prediction from every model."""

    plan: Folds
    predictors: Mapping[int, Sequence[HeldOutPredictor]]
    responses: Sequence[ObservedResponse]
    fitted: FittedRows

    def __call__(self, block: Block) -> _BlockScores:
        reference, evaluated = self.responses[0], [response(block) for response in self.responses]
        observed = evaluated[0][0]
        for response, (values, _) in zip(self.responses[1:], evaluated[1:], strict=True):
            if (np.abs(reference.convert_units(values, response) - observed) > 1e-9 * (1 + np.abs(observed))).any():
                raise DataError(
                    f"the models predict different responses, {reference.label} and {response.label}, so their scores "
                    "cannot be compared. Validate them separately."
                )
        pairs = zip(self.responses, evaluated, strict=True)
        trials = next((values[1] for response, values in pairs if response.is_binomial), None)
        is_eligible = self.fitted(block) & np.isfinite(observed) & (trials is None or trials > 0)
        folds = iter_rows_by_code(np.where(is_eligible, self.plan.get_codes(block), -1))
        held_out = {fold: indices for fold, indices in folds if fold in self.predictors}
        rows = np.concatenate([np.zeros(0, np.intp), *held_out.values()])  # in the order of the folds
        predicted, start = np.empty((len(self.responses), 3, len(rows))), 0
        for fold, indices in held_out.items():
            for values, predictor in zip(predicted, self.predictors[fold], strict=True):
                values[:, start : start + len(indices)] = predictor.predict_rows(block, indices, reference)
            start += len(indices)
        is_unscored = np.isnan(predicted[:, 0]).any(axis=0)
        if len(unscored := np.sort(rows[is_unscored])):
            rows, predicted = rows[~is_unscored], predicted[..., ~is_unscored]
        observed, keys = observed[rows], Units().compute_keys(block, seed=HASH_MODULUS - 1)[rows]
        trials = None if trials is None else trials[rows]
        return _BlockScores(
            tuple(summarise_predictions(observed, values, keys, trials) for values in predicted),
            {_UNSCORED_KEY: block.sample_rows(unscored)} if len(unscored) else {},
            bool(((observed != 0) & (observed != 1)).any()),
        )


def _merge_block_scores(first: _BlockScores, second: _BlockScores) -> _BlockScores:
    return _BlockScores(
        tuple(map(merge_score_sums, first.sums, second.sums, strict=True)),
        merge_row_errors(first.unscored, second.unscored),
        first.has_fractions or second.has_fractions,
    )


def _iter_problem_notes(
    models: Sequence[FittedModel], plan: Folds, scores: _BlockScores, failures: Mapping[int, str], is_refitted: bool
) -> Iterator[str]:
    if unscored := scores.unscored.get(_UNSCORED_KEY):
        cause = "a level that the fit had not seen" + ("" if is_refitted else ", or a missing predictor")
        yield f"No model is scored on {unscored} that could not be predicted, as with {cause}."
    if failures:
        yield (
            f"{len(failures):,} of the {plan.count:,} folds could not be fitted, so their rows are not scored. "
            f"In the first: {failures[min(failures)]}"
        )
    for number, model in enumerate(models if is_refitted else (), 1):
        while model.search is not None:
            model = model.search.start
        if model.spec.chosen_by is not None:
            yield (
                f"Model {number} came from a search by {model.spec.chosen_by} that cannot be repeated, so its scores "
                f"are "
                "too optimistic. Only a search's own result can repeat it, before it is changed or saved."
            )


def _iter_method_notes(
    models: Sequence[FittedModel],
    predictors: Mapping[int, Sequence[HeldOutPredictor]],
    frame: pd.DataFrame,
    response_name: str,
    level: float,
    is_refitted: bool,
) -> Iterator[str]:
    has_interval = frame["coverage"].notna()
    interval_note = (
        f" coverage and width are those of the {100 * level:g}% prediction interval." if has_interval.any() else ""
    )
    yield f"The scores are of the predicted mean, in the units of {response_name}.{interval_note}"
    for index, model in enumerate(models):
        if not has_interval.iloc[index] and "auc" not in frame:
            reasons = (fits[index].interval_error for fits in predictors.values())
            reason = next(filter(None, reasons), "it is undefined for some rows.")
            yield f"Model {index + 1} has no prediction interval: {reason}"
        if is_refitted and model.search is not None:
            yield (
                f"The search by {model.spec.chosen_by or 'suggest'} that chose model {index + 1} was repeated in each "
                f"fold."
            )
