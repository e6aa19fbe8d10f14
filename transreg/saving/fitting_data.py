"""Attaching data to a loaded model, after verifying that they are the rows that it was fitted to."""

import math
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from transreg.columns import Factor
from transreg.errors import DataError, TransregError, format_list
from transreg.linalg.r_factor import RFactor, compute_column_norms
from transreg.matrix.conform import conform_column
from transreg.matrix.design import Design, Variable
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.learn import attach_argument, expand_formula, learn_design
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.model_spec import ARRAY_ARGUMENT_COLUMNS
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import RFactorModel
from transreg.models.row_results import ResidualSummary
from transreg.passes.hashing import HASH_MODULUS, compute_digest
from transreg.saving.privacy import get_redactable_columns, map_expressions, replace_prototypes
from transreg.saving.version1 import Version1Source, to_version_1_hash_input
from transreg.solvers.least_squares import WorkingResponse, factorize_design
from transreg.sources import Source, open_source
from transreg.transforms.expression import ColumnReference, Expr, iter_subexpressions
from transreg.transforms.factors import Categorise

# Column norms are recomputed in another row order, so they differ by rounding error, which these far exceed.
_NORM_RELATIVE_TOLERANCE = 1e-5
_NORM_ABSOLUTE_TOLERANCE = 1e-9  # as a fraction of the largest norm


class DataDigest(NamedTuple):
    """The sum of the hashes of the fitted rows, as the format version `version` defines them."""

    value: int
    version: Literal[1, 2] = 2


def get_data_digest(model: FittedModel) -> DataDigest:
    """Return the digest of the rows of `model`, computing it on first use."""
    return model.get_or_compute_summary(DataDigest, lambda: _compute_digest(model.get_fitting_data(), 2))


def attach_fitting_data(model: FittedModel, data: object, arrays: Mapping[str, object]) -> FittedModel:
    """Return the loaded `model` with `data` as its rows. `arrays` has the arguments weights, subset and offset."""
    source = _attach_arrays(model, open_source(data), arrays)
    try:
        rows = _build_fitting_data(model, source)
        attached = model.with_fields(basis=replace(model.basis, design=rows.design), fitting_data=rows)
        compute_residuals = attached.build_working_evaluator()
        result = factorize_design(rows, attached.basis, lambda frame: WorkingResponse(*compute_residuals(frame)))
    except TransregError as error:
        raise DataError(f"this is not the data that the model was fitted to, or env lacks a value: {error}") from None
    counts = result.counts
    if (counts.total, counts.fitted) != (model.counts.total, model.counts.fitted):
        raise DataError(
            f"this is not the data that the model was fitted to. It used {model.counts.fitted:,} of "
            f"{model.counts.total:,} rows, and would use {counts.fitted:,} of these {counts.total:,}. "
            "To predict new rows, load the model without data and pass them to predict."
        )
    if _compute_digest(rows, get_data_digest(model).version) != get_data_digest(model):
        raise DataError(
            f"this is not the data that the model was fitted to: a value of {format_list(list(model.design.inputs))} "
            "differs. To predict new rows, load the model without data and pass them to predict."
        )
    # Model kind: only an R factor records the norms of the columns.
    if isinstance(model, RFactorModel) and not _has_same_norms(model, result.r_factor):
        raise TransregError("the rows are the same, but the formula gives them other values. Pass the fit's own env.")
    residuals: ResidualSummary | None = attached.summaries.get(ResidualSummary)
    if residuals is not None and residuals.labels:  # the row names were redacted, so compute the summary again
        del attached.summaries[ResidualSummary]
    return attached.with_fields(counts=model.counts._replace(positions=counts.positions))


def _has_same_norms(model: RFactorModel, r_factor: RFactor) -> bool:
    """Return whether `r_factor`, of the recomputed columns and residuals, has the norms that `model` recorded."""
    *column_norms, residual_norm = compute_column_norms(r_factor.add_penalty(model.penalty).r)
    *saved_norms, response_norm = compute_column_norms((model.least_squares_r_factor or model.r_factor).r)
    rtol, atol = _NORM_RELATIVE_TOLERANCE, _NORM_ABSOLUTE_TOLERANCE
    if not math.isclose(residual_norm, math.sqrt(model.residual_squares), rel_tol=rtol, abs_tol=atol * response_norm):
        return False
    if not model.has_capability(Capability.CONDITIONAL_MEAN):  # the R factor is then that of projected columns
        return True
    return np.allclose(column_norms, saved_norms, rtol=rtol, atol=atol * max(saved_norms, default=0))


def _attach_arrays(model: FittedModel, source: Source, arrays: Mapping[str, object]) -> Source:
    """Return `source` with a column for each of `arrays`, which must be exactly those that the fit had."""
    spec = model.spec
    for role, expression in (("weights", spec.weights), ("subset", spec.subset), ("offset", spec.offset)):
        was_array, argument = ARRAY_ARGUMENT_COLUMNS[role] in (expression or ""), arrays[role]
        if was_array and (argument is None or isinstance(argument, str)):
            raise DataError(
                f"the model was fitted with an array as its {role}, and a saved model holds no rows. "
                f"Pass the same array again: load(path, data, {role}=...)."
            )
        if argument is not None and not was_array:
            raise TransregError(f"the model was not fitted with an array as its {role}, so leave {role}= out.")
        _, source = attach_argument(role, argument, source)
    return source


def _build_fitting_data(model: FittedModel, source: Source) -> FittingData:
    """Return the rows of `model` in `source`, learning again what was not saved: the subset and unfitted levels."""
    saved = model.design
    if missing_names := sorted(set(saved.inputs).difference(source.names, ARRAY_ARGUMENT_COLUMNS.values())):
        raise DataError(f"it has no column named {format_list(missing_names)}.")
    is_redacted = model.counts.fitted < model.counts.total and saved.coding_version > 1
    factor_labels = [
        variable.label
        for variable in saved.variables
        if is_redacted and variable.is_factor and _has_learned_levels(variable.expr)
    ]
    spec = replace(model.spec, formula=f"~ {' + '.join(['1', *factor_labels])}", contrasts={})
    source = Version1Source(source) if saved.coding_version == 1 else source
    terms = replace(expand_formula(spec.formula, source), instruments=saved.terms.instruments)
    learned, source = learn_design(spec, terms, source)  # also attaches vectors from env
    source = source.inner if isinstance(source, Version1Source) else source
    learned_exprs = {variable.label: variable.expr for variable in learned.variables}
    prototypes = dict(saved.inputs)
    if is_redacted:
        prototypes |= {name: learned.inputs[name] for name in get_redactable_columns(saved) if name in learned.inputs}

    def restore_levels(variable: Variable) -> Expr:
        expr = learned_exprs.get(variable.label, variable.expr) if variable.is_factor else variable.expr
        return replace_prototypes(expr, prototypes)

    design = map_expressions(replace(saved, subset=learned.subset, required=learned.required), restore_levels)
    return FittingData(design, source.select(tuple(design.inputs)))


def _has_learned_levels(expr: Expr) -> bool:
    return any(
        isinstance(node.transform, ColumnReference | Categorise) and isinstance(node.prototype, Factor)
        for node in iter_subexpressions(expr)
    )


def _compute_digest(rows: FittingData, version: Literal[1, 2]) -> DataDigest:
    """Return the digest of `rows`, which depends on neither their order nor their storage."""
    required = rows.design.required if rows.design.terms.instruments else ()
    design: Design = replace(rows.design, subset=None, required=required)
    prototypes = sorted(design.inputs.items())

    def hash_frame(frame: ModelFrame) -> int:
        columns = (conform_column(name, frame.get_column(name), prototype) for name, prototype in prototypes)
        return compute_digest(map(to_version_1_hash_input, columns) if version == 1 else columns)

    return DataDigest(int(rows.reduce(hash_frame, operator.add)) % HASH_MODULUS, version)
