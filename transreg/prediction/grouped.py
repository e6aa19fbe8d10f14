"""Predictions from a mapping of models, with each row predicted by the model of its own group."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from transreg.errors import TransregError
from transreg.matrix.conform import open_new_data
from transreg.matrix.learn import attach_argument
from transreg.matrix.model_frame import WARNING_SUFFIX, build_model_frame
from transreg.models.grouped import GroupedModels, check_group_argument
from transreg.sources import Block, BlockResult, open_source
from transreg.sources.derived import BlockFunction, DeferredSource, iter_rows_by_code, take_block_rows
from transreg.sources.source import RowErrors, merge_row_errors


def predict_by_group(predict: Callable[..., Any], models: GroupedModels, newdata: object, **options: Any) -> Any:
    """Return `predict(model, rows, **options)` for each group's rows of `newdata`, or for the fitted rows.

    A frame starts with the groups' columns. A row whose group has no model is NaN.
    """
    if options["type"] == "terms":
        raise TransregError('type="terms" has a constant for each group. Predict from one model, as models[key].')
    check_group_argument("cluster", options["cluster"])
    encoder, fitted_design = models.encoder, models.rows.design if newdata is None else None
    source = models.rows.source if newdata is None else open_source(newdata)
    if not isinstance(options["weights"], int | float):
        options["weights"], source = attach_argument("weights", options["weights"], source)
    present = open_new_data(source, encoder.inputs).reduce(lambda block: set(encoder(block).tolist()), operator.or_)
    codes = [code for code in models.groups.index if code in present] or [models.groups.index[0]]
    needs_rows = options["interval"] is not None or options["target"] != "median"
    functions: dict[int, BlockFunction] = {
        code: predict(model, DeferredSource(source), **options)
        for code, model in zip(codes, models.iter_models(codes, needs_rows), strict=True)
    }
    _, names, inputs = functions[codes[0]]

    def predict_block(block: Block) -> BlockResult:
        values, row_codes = np.full((len(names or "."), block.size), np.nan), encoder(block)
        is_included = None
        if fitted_design is not None:
            frame = build_model_frame(fitted_design, block)
            is_usable = frame.to_block_result(values[:, : frame.size], padded=False).is_included
            is_included = frame.in_subset if fitted_design.na_action == "exclude" else is_usable
        else:
            is_usable = None
        is_predicted = np.isin(row_codes, codes)
        row_errors: RowErrors = {}
        if len(unmatched := np.flatnonzero(~is_predicted if is_usable is None else is_usable & ~is_predicted)):
            row_errors = {("the group has no model in", WARNING_SUFFIX): block.sample_rows(unmatched)}
        is_predicted &= True if is_usable is None else is_usable
        for code, indices in iter_rows_by_code(np.where(is_predicted, row_codes, -1)):
            result = functions[code].compute(take_block_rows(block, indices, tuple(inputs)))
            values[:, indices], row_errors = result.values, merge_row_errors(row_errors, result.row_errors)
        return BlockResult(values, is_included, row_errors)

    required = {**encoder.inputs, **inputs}
    rows = (
        source.select(tuple({**required, **fitted_design.inputs})) if fitted_design else open_new_data(source, required)
    )
    return rows.map_rows(predict_block, names, tuple(encoder.inputs) if names else ())
