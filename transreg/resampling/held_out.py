"""A model's predictions for held-out rows, as a function of a block that holds no training data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from transreg.columns import Codes, Floats
from transreg.errors import DataError, TransregError
from transreg.matrix.design import Design, Variable
from transreg.matrix.known_levels import find_rows_with_known_levels
from transreg.matrix.model_frame import WARNING_SUFFIX, build_model_frame
from transreg.models.model import FittedModel
from transreg.models.response_inversion import NotInvertibleError
from transreg.models.response_model import Support
from transreg.prediction.predict import predict
from transreg.sources import Block, Source
from transreg.sources.derived import BlockFunction, DeferredSource, take_block_rows
from transreg.transforms.expression import get_input_columns
from transreg.transforms.inverse import decompose_expression
from transreg.transforms.monotone import Affine


@dataclass(frozen=True, eq=False)
class ObservedResponse:
    """Evaluates the response in its own units, and for a binomial response the trials, by the design `design`.

    The response is `intercept` + `slope` * (its underlying column), as for a glm of I(y / 100).
    """

    label: str
    design: Design
    slope: float
    intercept: float
    is_binomial: bool

    @classmethod
    def from_model(cls, model: FittedModel, source: Source) -> ObservedResponse:
        scale, weights = model.response_scale, model.design.weights
        steps, slope, intercept = decompose_expression(scale.leaf).steps, 1.0, 0.0
        for step in steps if all(isinstance(step, Affine) for step in steps) else ():
            assert isinstance(step, Affine)
            slope, intercept = step.slope * slope, step.slope * intercept + step.intercept
        is_binomial = model.response_model.support is Support.PROPORTION
        has_trials = is_binomial and weights is not None and get_input_columns(weights.expr).keys() <= set(source.names)
        response = Variable(scale.variable, scale.leaf)
        design = Design(model.design.terms, (), response, weights=weights if has_trials else None)
        return cls(scale.variable, design, slope, intercept, is_binomial)

    def __call__(self, block: Block) -> Floats:
        """Return the response and the trials, with shape (2, rows). They are NaN if the response is missing."""
        frame = build_model_frame(self.design, block, WARNING_SUFFIX)
        values = np.array([frame.response, np.ones(frame.size) if frame.weights is None else frame.weights])
        return np.asarray(frame.to_block_result(values, padded=True).values)

    def convert_units(self, values: Floats, units: ObservedResponse) -> Floats:
        """Return `values`, which are in the `units` of another model's response, in those of this one."""
        if (units.slope, units.intercept) == (self.slope, self.intercept):
            return values
        return (values - units.intercept) / units.slope * self.slope + self.intercept


@dataclass(frozen=True, eq=False)
class HeldOutPredictor:
    """The mean and prediction interval of one fit. `interval_error` is the reason that it has no interval, if any."""

    function: BlockFunction
    design: Design
    response: ObservedResponse
    interval_error: str | None

    @classmethod
    def from_model(cls, model: FittedModel, source: Source, level: float) -> HeldOutPredictor:
        options: dict[str, Any] = {"scale": "original", "target": "mean"}
        try:
            model.get_original_scale()
        except NotInvertibleError:  # the left side as written is the response
            options = {}
        interval_error = None
        try:
            function = predict(model, DeferredSource(source), interval="prediction", level=level, **options)
        except TransregError as error:
            function, interval_error = predict(model, DeferredSource(source), **options), str(error)
        return cls(function, model.design.prediction_design, ObservedResponse.from_model(model, source), interval_error)

    def predict_rows(self, block: Block, indices: Codes, units: ObservedResponse) -> Floats:
        """Return the mean and limits in `units` for the rows `indices`, shape (3, rows). Unseen levels give NaN."""
        values, names = np.full((3, len(indices)), np.nan), tuple(self.function.inputs)
        rows = take_block_rows(block, indices, names)
        known: Codes | slice = slice(None)
        try:
            predicted = np.asarray(self.function.compute(rows).values)
        except DataError:  # an error with another cause is raised again by the second call
            known = find_rows_with_known_levels(self.design, rows)
            predicted = np.asarray(self.function.compute(take_block_rows(rows, known, names)).values)
        values[: len(predicted), known] = units.convert_units(predicted, self.response)
        return values if units.slope * self.response.slope > 0 else values[[0, 2, 1]]
