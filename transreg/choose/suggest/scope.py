"""The scope of one search: the candidates of some predictors and of the response, and the R factor of their columns."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from transreg.choose.suggest.candidates import (
    CandidateTerm,
    ColumnSample,
    PredictorTransform,
    ResponseTransform,
    iter_predictor_candidates,
)
from transreg.columns import Codes, Days, Floats
from transreg.diagnostics.omitted_terms import get_sample_fraction
from transreg.formula import deparse_expression, parse_expression, parse_formula
from transreg.formula.deparse import join_sides
from transreg.linalg.distributions import compute_chi_squared_p_value
from transreg.linalg.group_sums import sum_by_code
from transreg.matrix.design import Design, TermBlock
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.sampling import subsample_frame
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel
from transreg.reference_grid.predictors import get_numeric_variables
from transreg.submodels.partialling import get_row_positions, partial_out_terms
from transreg.transforms.expression import as_numbers
from transreg.transforms.smooths import is_smooth_call

SEARCH_SAMPLE_ROWS = 10_000  # enough to detect a 0.1% change in the residual standard deviation

_MAX_INTERACTION_COLUMNS = 600
_SCREEN_QUANTILES = 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98


class PredictorCandidates(NamedTuple):
    """The candidates for column `name`. The first is the model's current transform.

    `variable_index` is the design variable that its terms use, and `extra_indices` are its additional main effects.
    """

    name: str
    variable_index: int
    extra_indices: tuple[int, ...]
    candidates: tuple[PredictorTransform, ...]

    @property
    def main_terms(self) -> dict[str, CandidateTerm]:
        return {candidate.main.expression: candidate.main for candidate in self.candidates[::-1]}


@dataclass(frozen=True, eq=False)
class SearchScope:
    """`r` is the R factor of the candidates' columns and then the responses, with the fixed terms partialled out.

    `terms` maps each varying term's label to its indices in `predictors`. `blocks` maps (label, each predictor's main
    expression) to column indices of `r`. `added[i][k]` indexes the added columns of predictor i's candidate k.
    """

    predictors: tuple[PredictorCandidates, ...]
    responses: tuple[ResponseTransform, ...]
    terms: Mapping[str, tuple[int, ...]]
    blocks: Mapping[tuple[str, ...], Codes]
    added: Sequence[Sequence[Codes]]
    r: Floats
    lengths: Floats
    log_jacobians: Floats
    row_count: int
    fixed_parameter_count: float  # the number of parameters that never change
    has_unit_dispersion: bool


def get_search_fraction(model: FittedModel) -> float:
    """Return the fraction of the training rows that the search uses."""
    return get_sample_fraction(model, SEARCH_SAMPLE_ROWS)


def find_replaceable_predictors(model: FittedModel) -> dict[str, tuple[int, ...]]:
    """Return the predictors whose transform can be replaced, with their variable indices; the main variable first."""
    design, indices_by_name = model.design, {}
    main_effects = {term[0] for term in design.terms.terms if len(term) == 1}
    crossed, breakpoint_labels = _find_interacting_variables(design), set(model.breakpoints.index)
    for name, indices in get_numeric_variables(design).items():
        main = [index for index in indices if index in crossed]
        if (
            len(main) <= 1
            and not any(is_smooth_call(design.terms.variables[index]) for index in indices)
            and main_effects.issuperset(indices)
            and not any(design.variables[i].label in breakpoint_labels for i in indices)
        ):
            indices_by_name[name] = tuple(dict.fromkeys([*main, *indices]))
    return indices_by_name


def sample_columns(
    model: FittedModel, names: Sequence[str], excluded_positions: Sequence[int] = ()
) -> dict[str, ColumnSample]:
    """Return the range of each column in `names`, and its values in the searched rows, in one pass."""
    fraction = get_search_fraction(model)

    def sample_frame(frame: ModelFrame) -> list[ColumnSample]:
        sampled = subsample_frame(frame, fraction)
        is_used = ~np.isin(get_row_positions(sampled), excluded_positions) & (
            True if sampled.weights is None else sampled.weights > 0
        )
        pairs = ((_get_numeric_column(frame, name), _get_numeric_column(sampled, name)[is_used]) for name in names)
        return [ColumnSample(x.min(initial=np.inf), x.max(initial=-np.inf), values) for x, values in pairs]

    def merge_samples(first: list[ColumnSample], second: list[ColumnSample]) -> list[ColumnSample]:
        return [
            ColumnSample(
                np.minimum(a.minimum, b.minimum), np.maximum(a.maximum, b.maximum), np.append(a.sample, b.sample)
            )
            for a, b in zip(first, second, strict=True)
        ]

    samples = zip(names, model.get_fitting_data().reduce(sample_frame, merge_samples), strict=True)
    return {
        name: ColumnSample(float(sample.minimum), float(sample.maximum), np.sort(sample.sample))
        for name, sample in samples
    }


def screen_curvature(model: FittedModel, values: Mapping[str, ColumnSample]) -> dict[str, float]:
    """Return an approximate p-value for curvature in each predictor, from its mean residuals in eight bins."""
    cuts = {
        name: column.sample[(np.array(_SCREEN_QUANTILES) * len(column.sample)).astype(int)]
        for name, column in values.items()
    }
    working, fraction, bin_count = (
        model.build_working_evaluator(),
        get_search_fraction(model),
        len(_SCREEN_QUANTILES) + 1,
    )

    def sum_frame(full_frame: ModelFrame) -> Floats:
        frame = subsample_frame(full_frame, fraction)
        residuals, weights = working(frame)
        scores = residuals if weights is None else residuals * weights
        codes = (edges.searchsorted(_get_numeric_column(frame, name)) for name, edges in cuts.items())
        return np.array(
            [[sum_by_code(bin_codes, column, bin_count) for column in (scores, weights)] for bin_codes in codes]
        )

    sums, weights = model.get_fitting_data().reduce(sum_frame, operator.add).transpose(1, 0, 2)
    statistics = (sums**2 / np.where(weights > 0, weights, 1)).sum(axis=1) / model.statistics.dispersion
    df = np.maximum((weights > 0).sum(axis=1) - 2, 1)
    return dict(zip(cuts, compute_chi_squared_p_value(statistics, df).tolist(), strict=True))


def build_search_scope(
    model: FittedModel,
    costs: Mapping[str, float],
    responses: Sequence[ResponseTransform],
    allows_smooths: bool,
    excluded_positions: Sequence[int] = (),
) -> SearchScope:
    """Return the `SearchScope`, from two passes that skip the rows at `excluded_positions`.

    `costs` maps each predictor to search to the cost of its current transform. `responses` are alternative left sides.
    """
    design, scale = model.design, model.response_scale
    y = scale.variable
    values = sample_columns(model, [*costs, *([y] if responses else [])], excluded_positions)
    predictors = _build_predictor_candidates(model, values, costs, allows_smooths)
    position_by_variable = {predictor.variable_index: position for position, predictor in enumerate(predictors)}
    varying = [part for part in design.non_intercept_blocks if position_by_variable.keys() & set(part.variables)]
    extras = {(index,) for predictor in predictors for index in predictor.extra_indices}
    replaced = [*varying, *(part for part in design.non_intercept_blocks if part.variables in extras)]

    def evaluate_blocks(frame: ModelFrame) -> dict[tuple[object, ...], Floats]:
        evaluated = _evaluate_candidate_blocks(frame, predictors, varying) | {
            (k,): response.apply(_get_numeric_column(frame, y)) for k, response in enumerate(responses)
        }
        return {key: np.atleast_2d(block) for key, block in evaluated.items()}

    def stack_blocks(frame: ModelFrame) -> Floats:
        return np.vstack([np.zeros((0, frame.size)), *evaluate_blocks(frame).values()])

    widths = model.get_fitting_data().source.summarise_first_block(
        model.get_fitting_data().build_block_function(
            lambda frame: {key: len(block) for key, block in evaluate_blocks(subsample_frame(frame, 0)).items()}
        )
    )
    column_count, fraction = sum(widths.values()), get_search_fraction(model)
    r, lengths, row_count = partial_out_terms(
        model,
        stack_blocks,
        column_count,
        excluded_terms={p.label for p in replaced},
        sample_fraction=fraction,
        excluded_rows=excluded_positions,
    )
    order = np.insert(
        np.arange(column_count), column_count - len(responses), column_count
    )  # the model's own response goes first
    ends = np.cumsum([*widths.values()], dtype=np.intp)
    blocks = {key: np.arange(end - width, end) for (key, width), end in zip(widths.items(), ends, strict=True)}
    assert design.terms.response is not None
    current_response = ResponseTransform(
        deparse_expression(design.terms.response),
        scale.apply_forward,
        scale.compute_log_jacobian,
        0.0,
        int(model.get_auxiliary_parameter("lambda") is not None),
    )
    return SearchScope(
        predictors,
        (current_response, *responses),
        {
            part.label: tuple(position_by_variable[index] for index in part.variables if index in position_by_variable)
            for part in varying
        },
        blocks,  # type: ignore[arg-type]
        [[blocks[predictor.variable_index, k] for k in range(len(predictor.candidates))] for predictor in predictors],
        r[:, order],
        lengths[order],
        np.array(
            [response.log_slope(values[y].sample).sum() for response in (current_response, *responses)]
            if responses
            else [0.0]
        ),
        row_count,
        max(
            model.statistics.parameter_count
            - current_response.parameter_count
            - sum(len(part.names) for part in replaced),
            0,
        ),
        model.response_model.is_discrete,
    )


def build_formula(
    model: FittedModel, left: str, picks: Sequence[tuple[PredictorCandidates, PredictorTransform]]
) -> str:
    """Return the formula of `model` with `left` and the transforms in `picks`. `segmented` adds any hinge."""
    terms = model.design.terms
    if not picks:
        return join_sides(parse_expression(left), deparse_expression(parse_formula(model.formula).right))
    variables, term_indices = list(terms.variables), list(terms.terms)
    for predictor, candidate in picks:
        variables[predictor.variable_index] = parse_expression(candidate.main.expression)
        term_indices = [term for term in term_indices if term[0] not in predictor.extra_indices]
        if candidate.added and not candidate.is_hinge:
            term_indices.insert(term_indices.index((predictor.variable_index,)) + 1, (len(variables),))
            variables.append(parse_expression(candidate.added.expression))
    return replace(
        terms, response=parse_expression(left), variables=tuple(variables), terms=tuple(term_indices)
    ).to_text()


def supports_smooths(model: FittedModel) -> bool:
    """Return whether `gam` can fit the terms of `model`: it has no absorbed factors, random effects or breakpoints."""
    return not (model.design.terms.absorbed or model.random_effect_groups or model.breakpoint_terms)


def _find_interacting_variables(design: Design) -> set[int]:
    return {index for term in design.terms.terms if len(term) > 1 for index in term}


def _build_predictor_candidates(
    model: FittedModel, values: Mapping[str, ColumnSample], costs: Mapping[str, float], allows_smooths: bool
) -> tuple[PredictorCandidates, ...]:
    """Return each predictor's candidates.

    An interaction needs columns for every combination of candidates. While those exceed `_MAX_INTERACTION_COLUMNS`, the
    predictors in the widest interaction are restricted to their current main transform.
    """
    design, roles, by_index = model.design, find_replaceable_predictors(model), {}
    crossed, allows_hinges = (_find_interacting_variables(design), model.has_capability(Capability.BREAKPOINT_SEARCH))
    for name, cost in costs.items():
        (index, *extras), prototype, sample = roles[name], design.inputs[name], values[name]
        variable, is_date = design.variables[index], isinstance(prototype, Days) and prototype.dated
        labels = [design.variables[k].label for k in roles[name]]
        current = PredictorTransform(
            " + ".join(labels), cost, CandidateTerm(variable.label, np.positive, variable.count_columns(False))
        )
        others = (
            iter_predictor_candidates(name, sample, is_date, allows_smooths and index not in crossed, allows_hinges)
            if sample.is_searchable
            else ()
        )
        by_index[index] = PredictorCandidates(
            name, index, tuple(extras), (current, *(option for option in others if option.terms != labels))
        )

    def count_columns(part: TermBlock) -> float:
        options = (by_index[index] for index in part.variables if index in by_index)
        ratios = (
            sum(main.column_count for main in option.main_terms.values()) / option.candidates[0].main.column_count
            for option in options
        )
        return len(part.names) * math.prod(ratios)

    interactions = [
        part
        for part in design.non_intercept_blocks
        if len(part.variables) > 1 and by_index.keys() & set(part.variables)
    ]
    while interactions and sum(map(count_columns, interactions)) > _MAX_INTERACTION_COLUMNS:
        interactions.remove(widest := max(interactions, key=count_columns))
        for index in by_index.keys() & set(widest.variables):
            retained = (
                option
                for option in by_index[index].candidates
                if option.main.expression == design.variables[index].label
            )
            by_index[index] = by_index[index]._replace(candidates=tuple(retained))
    return tuple(by_index.values())


def _evaluate_candidate_blocks(
    frame: ModelFrame, predictors: Sequence[PredictorCandidates], parts: Sequence[TermBlock]
) -> dict[tuple[object, ...], Floats]:
    blocks: dict[tuple[object, ...], Floats] = {}
    mains, empty = {}, np.zeros((0, frame.size))
    for predictor in predictors:
        x, current = _get_numeric_column(frame, predictor.name), predictor.candidates[0].main.expression
        mains[predictor.variable_index] = {
            text: frame.values[predictor.variable_index] if text == current else main.apply(x)
            for text, main in predictor.main_terms.items()
        }
        blocks[predictor.variable_index, 0] = np.vstack(
            [empty, *(frame.values[index] for index in predictor.extra_indices)]
        )
        for candidate_index, candidate in enumerate(predictor.candidates[1:], 1):
            blocks[predictor.variable_index, candidate_index] = candidate.added.apply(x) if candidate.added else empty
    for part in parts:
        swapped = [index for index in part.variables if index in mains]
        for texts in product(*(mains[index] for index in swapped)):
            values = {index: frame.values[index] for index in part.variables}
            values |= {index: mains[index][text] for index, text in zip(swapped, texts, strict=True)}
            blocks[part.label, *texts] = part.evaluate_columns(values, slice(None))
    return blocks


def _get_numeric_column(frame: ModelFrame, name: str) -> Floats:
    return as_numbers(frame.get_column(name))
