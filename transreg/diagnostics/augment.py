"""`augment`: a frame of per-row results, as in R's broom."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from transreg.diagnostics.influence import build_row_influence_evaluator, collect_leverage_one_errors
from transreg.errors import format_list, warn
from transreg.estimators.linear.fit import warn_if_perfect
from transreg.matrix.conform import conform_column, open_new_data
from transreg.matrix.model_frame import WARNING_SUFFIX, ModelFrame, build_model_frame
from transreg.matrix.model_spec import ARRAY_ARGUMENT_COLUMNS
from transreg.models.model import FittedModel, check_model
from transreg.public import public
from transreg.solvers.glm.binomial import build_trials_evaluator
from transreg.sources import Block, BlockResult, open_source
from transreg.transforms import ColumnReference, as_numbers, evaluate_expression, get_input_columns

_RESULT_COLUMNS = ("fitted", "resid", "hat", "sigma", "cooksd", "std_resid")


@public
def augment(model: FittedModel, newdata: object = None) -> Any:
    """The data with the model's results beside it, on the model's scale.

    The fitted rows have the columns that the model reads, its one-column expressions such as `log(y)`, and `fitted`,
    `resid`, `hat`, `sigma` (without that row), `cooksd` and `std_resid`. `newdata` keeps all its columns and gains
    `fitted`, and `resid` too if it holds the response.

    For a glm, `fitted` is on the link's scale and the residuals are deviance residuals, which new rows do not get.

    >>> from transreg import datasets, lm
    >>> m = lm("dist ~ speed", datasets.load("cars"))
    >>> augment(m).head(2).round(3)
       dist  speed  fitted   resid    hat   sigma  cooksd  std_resid
    0     2      4  -1.849   3.849  0.115  15.531   0.005      0.266
    1    10      4  -1.849  11.849  0.115  15.433   0.044      0.819
    >>> augment(m, {"car": ["new"], "speed": [21]}).round(1)
       car  speed  fitted
    0  new     21    65.0
    """
    check_model(model)
    model = model.full_model
    return _augment_fitted_rows(model) if newdata is None else _augment_new_rows(model, newdata)


def _augment_fitted_rows(model: FittedModel) -> Any:
    """Return the training rows with their fitted values, residuals and influence measures."""
    warn_if_perfect(model)
    design, evaluate_influence, evaluate_residuals = (
        model.design,
        build_row_influence_evaluator(model),
        model.build_residual_evaluator(),
    )
    predictor = (
        None
        if model.response_model.has_additive_errors
        else model.build_linear_predictor(None, check_estimability=False)
    )
    assert design.response is not None
    input_columns = [
        name
        for name in {**get_input_columns(design.response.expr), **design.inputs}
        if name not in ARRAY_ARGUMENT_COLUMNS.values()
    ]
    derived_indices = {
        variable.label: index
        for index, variable in enumerate((design.response, *design.variables))
        if not (variable.is_factor or isinstance(variable.expr.transform, ColumnReference))
        and variable.count_columns(False) == 1
        and variable.label not in input_columns
        and (index or build_trials_evaluator(design) is None)
    }
    is_padded = design.na_action == "exclude"

    def process_frame(frame: ModelFrame) -> BlockResult:
        assert frame.response is not None
        values, row_influence, resid = (
            (frame.response, *frame.values),
            evaluate_influence(frame),
            evaluate_residuals(frame),
        )
        influence, sigma, standardised = (
            row_influence.pearson,
            row_influence.deviance.deleted_sigma,
            row_influence.standardised,
        )
        fitted = frame.response - resid if predictor is None else predictor.evaluate_frame(frame).value
        if frame.weights is not None:
            sigma[frame.weights == 0], standardised[frame.weights == 0] = row_influence.deviance.sigma, np.nan
        measures = influence.hat, sigma, influence.cooks_distance, standardised
        columns = np.array([*(values[index] for index in derived_indices.values()), fitted, resid, *measures])
        return frame.to_block_result(columns, is_padded)._replace(
            row_errors=collect_leverage_one_errors(frame, influence.hat == 1)
        )

    return model.get_fitting_data().source.map_rows(
        model.get_fitting_data().build_block_function(process_frame),
        _deduplicate_names([*derived_indices, *_RESULT_COLUMNS], input_columns),
        input_columns=input_columns,
    )


def _augment_new_rows(model: FittedModel, newdata: object) -> Any:
    """Return `newdata` with fitted values, and with residuals if it contains the response's columns."""
    design, response, source = model.design.prediction_design, model.design.response, open_source(newdata)
    assert response is not None
    response_inputs = get_input_columns(response.expr)
    if not (model.response_model.has_additive_errors and response_inputs.keys() <= set(source.names)):
        response_inputs = {}
    predictor = model.build_linear_predictor(None)

    def process_block(block: Block) -> BlockResult:
        frame = build_model_frame(design, block, WARNING_SUFFIX)
        values = predictor.evaluate_columns(frame, lambda fit: fit.estimate[None])
        if response_inputs:
            columns = {
                name: conform_column(name, frame.get_column(name), prototype)
                for name, prototype in response_inputs.items()
            }
            resid = as_numbers(evaluate_expression(response.expr, columns)) - values
            values = np.vstack([values, np.where(np.isfinite(resid), resid, np.nan)])
        return frame.to_block_result(values, padded=True)

    names = _deduplicate_names(_RESULT_COLUMNS[: 2 if response_inputs else 1], source.names)
    return open_new_data(source, {**design.inputs, **response_inputs}).map_rows(
        process_block, names, input_columns=source.columns
    )


def _deduplicate_names(names: Sequence[str], data_columns: Sequence[str]) -> list[str]:
    """Return `names`, with broom's leading dot added to each that collides with one of `data_columns`."""
    reserved, result = set(data_columns), []
    for name in names:
        while name in reserved:
            name = f".{name}"
        result.append(name)
    if renamed := [name for name in result if name not in names]:
        warn(f"the data already has columns named as augment's are, so the new ones are {format_list(renamed)}.")
    return result
