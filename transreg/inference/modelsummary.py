"""`modelsummary`: the estimates of several models, matched by coefficient. `printing.publication` formats them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from transreg.covariance.selection import attach_covariance, resolve_covariance
from transreg.effects.contrasts import Estimates
from transreg.errors import TransregError, check_choice, strip_hint, suggest_name
from transreg.formula import format_label as label_of
from transreg.inference.coefficient_rows import (
    Coefficient,
    Selection,
    as_list,
    iter_coefficients,
    iter_effect_rows,
    list_hidden_terms,
    merge_coefficients,
    select_coefficients,
)
from transreg.inference.notes import format_response
from transreg.inference.tidy import build_tidy_columns, check_boolean, glance
from transreg.linalg.distributions import check_level
from transreg.matrix.model_spec import ARRAY_ARGUMENT_COLUMNS
from transreg.models.covariance import Covariance
from transreg.models.model import FittedModel, check_model
from transreg.printing.labels import Labels, apply_labels, check_labels, relabel_covariance_title
from transreg.printing.publication import STATISTICS, CoefficientRow, ModelColumn, ModelTable
from transreg.public import public

_MAX_DIGITS = 15  # the decimal precision of a float
_STARS = {"+": 0.1, "*": 0.05, "**": 0.01, "***": 0.001}
_ABSORBED = re.compile(r"(?:(?<=Absorbed: )|(?<=\), )|(?<=levels of )|(?<=level of )).+?(?= \([\d,]+ )")


@public
def modelsummary(
    *models: FittedModel | Estimates,
    names: Sequence[str] | None = None,
    keep: Selection = None,
    drop: Selection = None,
    labels: Labels | None = None,
    stats: str | Sequence[str] | None = None,
    stars: bool | Mapping[str, float] = False,
    exponentiate: bool | Sequence[bool] = False,
    conf_int: bool | None = None,
    method: str | None = None,
    level: float = 0.95,
    digits: int | None = None,
    vcov: object = None,
    cluster: object = None,
) -> ModelTable:
    """Models side by side, each with its own errors. The table has `.to_latex()`, `.to_html()` and `.to_markdown()`.

    `keep` and `drop` name coefficients, terms or variables, and `stats` names columns of `glance`. `conf_int` shows
    intervals in place of standard errors, which is the default for the ratios that `exponentiate` gives.
    The terms of a spline or polynomial are not exponentiated. `method` is that of `confint`. A result of
    `avg_comparisons`, `contrast` or `delta_method` may stand in place of a model.

    >>> from transreg import datasets, lm
    >>> cars = datasets.load("mtcars")
    >>> modelsummary(lm("mpg ~ wt", cars), lm("mpg ~ wt + hp", cars), drop="(Intercept)", stats="nobs")
    -------------------------------------
                          (1)        (2)
    -------------------------------------
    Response              mpg        mpg
    -------------------------------------
    wt                 -5.344    -3.878
                       (0.559)   (0.633)
    hp                           -0.0318
                                 (0.0090)
    -------------------------------------
    Observations       32        32
    Standard errors  ordinary   ordinary
    -------------------------------------
    Standard errors are in brackets.
    Errors are ordinary.
    """
    for model in models:
        if isinstance(model, list | tuple | Mapping):
            unpacked = "*models.values(), names=list(models)" if isinstance(model, Mapping) else "*models"
            raise TransregError(f"modelsummary takes the models themselves. Write modelsummary({unpacked}).")
        if not isinstance(model, Estimates):
            check_model(model)
        elif vcov is not None or cluster is not None:
            raise TransregError(
                "vcov and cluster cannot change a table of effects. Pass them to the call that made it."
            )
    if not models:
        raise TransregError("modelsummary needs at least one model, as in modelsummary(m1, m2).")
    check_level(level)
    check_choice("method", method, (None, "profile", "wald", "anderson-rubin"))
    if conf_int is not None:
        check_boolean("conf_int", conf_int)
    if digits is not None and (
        isinstance(digits, bool) or not isinstance(digits, int | np.integer) or not 0 <= digits <= _MAX_DIGITS
    ):
        raise TransregError(f"digits must be a number of decimals from 0 to {_MAX_DIGITS}, not {digits!r:.60}.")
    fits = {index: model for index, model in enumerate(models) if not isinstance(model, Estimates)}
    labels = check_labels(labels, {name for fit in fits.values() for name in (*fit.design.inputs, *fit.design.names)})
    exponentiate_flags = _broadcast_flag("exponentiate", exponentiate, len(models))
    tables = [model for model in models if isinstance(model, Estimates)]
    has_ratios = any(exponentiate_flags[index] for index in fits) or any(table.is_ratio for table in tables)
    interval_level = level if (has_ratios if conf_int is None else conf_int) else None
    if interval_level and (other_levels := {table.level for table in tables} - {level}):
        raise TransregError(f"a table of effects has intervals at level={min(other_levels)}. Pass the same level here.")
    fit_rows = {
        index: list(iter_coefficients(fit.design, labels))[fit.parametric_columns] for index, fit in fits.items()
    }
    coefficients_by_model = [
        list(iter_effect_rows(model, merge_coefficients([*fit_rows.values()]), labels))
        if isinstance(model, Estimates)
        else fit_rows[index]
        for index, model in enumerate(models)
    ]
    all_coefficients = merge_coefficients(coefficients_by_model)
    dropped = {coefficient.key for coefficient in select_coefficients("drop", drop, all_coefficients)}
    displayed = [
        coefficient
        for coefficient in (all_coefficients if keep is None else select_coefficients("keep", keep, all_coefficients))
        if coefficient.key not in dropped
    ]
    if vcov is not None or cluster is not None:
        fits = {index: attach_covariance(fit, vcov, cluster) for index, fit in fits.items()}
    has_statistics = stats is None or len(as_list(stats)) > 0
    fit_statistics = [_compute_fit_statistics(fit) if has_statistics else {} for fit in fits.values()]
    statistics, columns = dict(zip(fits, _select_statistics(stats, fit_statistics), strict=True)), []
    for index, (name, model) in enumerate(zip(_build_headings(names, len(models)), models, strict=True)):
        coefficients = coefficients_by_model[index]
        index_by_key = {coefficient.key: position for position, coefficient in enumerate(coefficients)}
        rows = {number: index_by_key[row.key] for number, row in enumerate(displayed) if row.key in index_by_key}
        if isinstance(model, Estimates):
            column = _build_effect_column(model, list(rows.values()), labels)
        else:
            selected = {position: coefficients[position] for position in rows.values()}
            column = _build_model_column(
                fits[index], selected, interval_level, exponentiate_flags[index], method, labels
            )
            column = column._replace(
                statistics=statistics[index],
                omitted_terms=tuple(list_hidden_terms(coefficients, displayed, labels)),
                notes=(*column.notes, *_format_recoding_notes(coefficients, displayed, labels)),
            )
        columns.append(column._replace(name=name, estimates=column.estimates.set_axis(list(rows))))
    terms = tuple(CoefficientRow(coefficient.name, coefficient.label) for coefficient in displayed)
    return ModelTable(terms, tuple(columns), interval_level, _parse_stars(stars), digits, labels)


def _build_model_column(
    model: FittedModel,
    coefficients: Mapping[int, Coefficient],
    level: float | None,
    exponentiate: bool,
    method: str | None,
    labels: Labels,
) -> ModelColumn:
    """Return the unnamed column of `coefficients`, whose keys are design columns, with intervals if `level` is set."""
    covariance = resolve_covariance(model)
    # A model that was loaded without its data cannot be profiled.
    method = method or ("wald" if model.fitting_data is None else model.get_default_interval_method(covariance))
    notes = [f"{role}: {text}" for role, text in iter_row_arguments(model, labels)]
    if level and method == "profile":
        notes.append("Intervals are from the profile likelihood")
    if level and method == "anderson-rubin":
        notes.append("The instrumented term has the Anderson-Rubin interval")
    basis_terms = {index: row.term for index, row in coefficients.items() if exponentiate and row.is_basis}
    estimates = _build_estimates(model, [k for k in coefficients if k not in basis_terms], level, exponentiate, method)
    if basis_terms:
        estimates = pd.concat([estimates, _build_estimates(model, list(basis_terms), level, False, method)])
        terms = ", ".join(apply_labels(term, labels) for term in dict.fromkeys(basis_terms.values()))
        notes.append(f"Not exponentiated, since the coefficients of a curve mean nothing alone: {terms}")
    notes += (format_reader_note(note, labels) for note in (*model.table_notes, *model.search_notes))
    notes += _format_smooth_notes(model, covariance, labels)
    absorbed = zip(model.design.terms.absorbed, model.design.terms.absorbed_labels, strict=True)
    return ModelColumn(
        response=apply_labels(format_response(model), labels) + _format_success_level(model),
        family=_format_family(model),
        estimates=estimates.loc[list(coefficients)],
        exponentiated=exponentiate,
        absorbed={frozenset(map(label_of, nodes)): apply_labels(factor, labels) for nodes, factor in absorbed},
        covariance_label=_format_covariance_label(covariance, labels),
        covariance_title=relabel_covariance_title(covariance.title, labels) or "ordinary",
        notes=tuple(notes),
    )


def _build_effect_column(table: Estimates, indices: Sequence[int], labels: Labels) -> ModelColumn:
    """Return the unnamed column of the rows of `table` at `indices`."""
    covariance, p_values = table.estimate.covariance, table.frame.get("p_value", table.estimate.p_value)
    estimates = table.frame[["estimate", "std_error", "conf_low", "conf_high"]]
    return ModelColumn(
        response=apply_labels(table.response, labels),
        family="ratios" if table.is_ratio else "effects",
        estimates=estimates.assign(p_value=p_values, is_ratio=table.is_ratio).iloc[list(indices)],
        exponentiated=False,
        absorbed=None,
        covariance_label=_format_covariance_label(covariance, labels),
        covariance_title=relabel_covariance_title(covariance.title, labels) or "ordinary",
        notes=(table.format_title(labels), *table.list_reader_notes()),
    )


def iter_row_arguments(model: FittedModel, labels: Labels) -> Iterator[tuple[str, str]]:
    """Yield (role, text) for the subset, weights and offsets, which affect the estimates but have no coefficient."""
    formula_offsets = (label_of(node).removeprefix("offset(").removesuffix(")") for node in model.design.terms.offsets)
    offsets = " + ".join(filter(None, (*formula_offsets, model.spec.offset))) or None
    for role, text in (("subset", model.spec.subset), ("weights", model.spec.weights), ("offset", offsets)):
        if text is not None:
            yield (
                role.capitalize(),
                "given for each row" if ARRAY_ARGUMENT_COLUMNS[role] in text else apply_labels(text, labels),
            )


def _format_smooth_notes(model: FittedModel, covariance: Covariance, labels: Labels) -> list[str]:
    """Return a note for each smooth, since its coefficients have no rows."""
    if (tabulate_smooths := model.get_summary_attributes(covariance).get("smooths")) is None:
        return []
    return [
        f"Smooth {apply_labels(label, labels)}: {edf:.1f} effective degrees of freedom, "
        + ("p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}")
        for label, edf, p_value in tabulate_smooths()[["edf", "p_value"]].itertuples()
    ]


def _format_success_level(model: FittedModel) -> str:
    """Return the modelled level of a two-level response, which determines the signs of the coefficients, or ""."""
    return f" = {level}" if (level := model.response_model.success_level) else ""


def format_reader_note(note: str, labels: Labels) -> str:
    """Return a model's `note` with absorbed factors relabelled, and without its programming hint."""
    return _ABSORBED.sub(lambda match: apply_labels(match[0], labels), strip_hint(note))


def _format_recoding_notes(
    coefficients: Sequence[Coefficient], displayed: Sequence[Coefficient], labels: Labels
) -> list[str]:
    """Return a note for each factor whose contrasts or reference level differ from the first model that has it."""
    first_codings = {coefficient.key: coefficient.coding for coefficient in displayed}
    terms = dict.fromkeys(
        apply_labels(coefficient.term, labels)
        for coefficient in coefficients
        if first_codings.get(coefficient.key, coefficient.coding) != coefficient.coding
    )
    return [f"The contrasts or reference level of {term} differ from an earlier model's" for term in terms]


def _compute_fit_statistics(model: FittedModel) -> dict[str, float]:
    fit = {str(name): float(value) for name, value in glance(model).iloc[0].items()}
    compute_within = model.get_summary_attributes(model.get_default_covariance()).get("within_r_squared")
    if compute_within is not None and not math.isnan(within_r_squared := compute_within()):
        fit["within_r_squared"] = within_r_squared
    return fit


def _format_family(model: FittedModel) -> str:
    """Return the name of the family, with the link unless it is the default, or "" for a linear model."""
    return "" if model.response_model.has_additive_errors else model.response_model.label


def _format_covariance_label(covariance: Covariance, labels: Labels) -> str:
    if covariance.cluster_names:
        return f"by {' and '.join(apply_labels(name, labels) for name in covariance.cluster_names)}"
    if covariance.title.startswith("Driscoll-Kraay"):
        return "Driscoll-Kraay"
    return "ordinary" if covariance.is_ordinary else covariance.kind


def _build_estimates(
    model: FittedModel, indices: Sequence[int], level: float | None, exponentiate: bool, method: str
) -> pd.DataFrame:
    """Return `tidy` for the coefficients at `indices`. A ratio r has the delta-method error r |log r / statistic|."""
    frame = pd.DataFrame(
        build_tidy_columns(model, resolve_covariance(model), indices, level, exponentiate, method), list(indices)
    )
    if exponentiate:
        with np.errstate(all="ignore"):
            ratio_errors = frame["estimate"] * np.abs(np.log(frame["estimate"]) / frame["statistic"])
        frame["std_error"] = ratio_errors.where(frame["estimate"] != 1, frame["std_error"])
    return frame.assign(is_ratio=exponentiate)


def _select_statistics(stats: object, fits: Sequence[Mapping[str, float]]) -> list[dict[str, float]]:
    """Return the `stats` of each fit. The default is R-squared where it is defined, and otherwise the likelihood."""
    if stats is None:
        linear, other = (
            ("nobs", "r_squared", "adj_r_squared", "within_r_squared"),
            (
                *("nobs", "pseudo_r_squared", "within_pseudo_r_squared"),
                *("r_squared_marginal", "r_squared_conditional", "log_lik", "aic"),
            ),
        )
        return [{key: fit[key] for key in (linear if "r_squared" in fit else other) if key in fit} for fit in fits]
    available = list(dict.fromkeys(key for fit in fits for key in fit))
    for key in (requested := as_list(stats)):
        if key not in (*available, *STATISTICS):
            raise TransregError(
                f"stats has {key!r:.60}, which is not a column of glance.{suggest_name(str(key), available)} "
                f"Those are {', '.join(available)}."
            )
    return [{key: fit.get(key, np.nan) for key in requested} for fit in fits]


def _build_headings(names: object, model_count: int) -> list[str]:
    headings = [f"({number + 1})" for number in range(model_count)] if names is None else list(map(str, as_list(names)))
    if len(headings) != model_count or len(set(headings)) != model_count:
        raise TransregError(
            f"names must have a different name for each of the {model_count} models, not {names!r:.60}."
        )
    return headings


def _broadcast_flag(argument: str, value: object, model_count: int) -> list[bool]:
    values = [value] * model_count if isinstance(value, bool | np.bool_) else as_list(value)
    if len(values) != model_count or not all(isinstance(flag, bool | np.bool_) for flag in values):
        raise TransregError(f"{argument} must be True, False or one of those for each model, not {value!r:.60}.")
    return [bool(flag) for flag in values]


def _parse_stars(stars: object) -> dict[str, float]:
    if isinstance(stars, bool | np.bool_):
        return _STARS if stars else {}
    if not isinstance(stars, Mapping) or not all(
        isinstance(mark, str) and isinstance(p, float) and 0 < p < 1 for mark, p in stars.items()
    ):
        raise TransregError('stars must be True, False or a dict of p-values, as in {"*": 0.1, "**": 0.05}.')
    return dict(sorted(stars.items(), key=lambda pair: -pair[1]))
