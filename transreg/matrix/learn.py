"""Learning a design from a formula and a source: the passes that learn state, and the validation of each variable."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from transreg.columns import Contrast, Factor, Text
from transreg.errors import DataError, FormulaError, TransregError, suggest_name, warn
from transreg.formula import (
    Node,
    Terms,
    deparse_expression,
    expand_terms,
    format_label,
    has_dot,
    parse_expression,
    parse_formula,
)
from transreg.formula.ast import Call, Name
from transreg.formula.random_terms import Group, check_no_random_terms, expand_random_terms, format_group_label
from transreg.matrix.design import AbsorbedFactor, Design, RandomFactor, Variable
from transreg.matrix.levels import CrossedLevels, learn_crossed_levels
from transreg.matrix.model_spec import ARRAY_ARGUMENT_COLUMNS, CLUSTER_COLUMN_PREFIX, RETAINED_COLUMN, ModelSpec
from transreg.matrix.variable_requests import (
    VariableRequest,
    build_variable,
)
from transreg.passes.scheduler import PassGenerator, run_concurrently, run_passes
from transreg.sources import Block, Source
from transreg.transforms import CompileScope, compile_node, learn_implicit_factor
from transreg.transforms.compile import ConstantBudget
from transreg.transforms.expression import ColumnReference, Constant, ConstantValue, Expr, as_value, evaluate_expression
from transreg.transforms.factors import LEVEL_LIMIT
from transreg.transforms.smooths import compile_smooth, is_smooth_call


def expand_formula(formula: str, source: Source) -> Terms:
    """Return the terms of `formula`, with a dot expanded to the data columns of `source`."""
    if (terms := _expand_without_columns(formula)) is not None:
        return terms
    hidden = (*ARRAY_ARGUMENT_COLUMNS.values(), CLUSTER_COLUMN_PREFIX, RETAINED_COLUMN)
    return expand_terms(parse_formula(formula), tuple(name for name in source.columns if not name.startswith(hidden)))


@lru_cache(maxsize=256)
def _expand_without_columns(formula: str) -> Terms | None:
    """Return the terms of `formula`, or None if it has a dot."""
    parsed = parse_formula(formula)
    return None if has_dot(parsed) else expand_terms(parsed, ())


def learn_design(spec: ModelSpec, terms: Terms, source: Source) -> tuple[Design, Source]:
    """Return the design, whose factors still have every level in the data, and `source` with its columns selected."""
    for note in terms.notes:
        warn(note)
    _check_removed_terms(terms, source, spec.env)
    requests, random_blocks = _plan_variables(
        terms,
        spec.family,
        spec.reml is not None,
        spec.allows_smooths,
        spec.weights,
        spec.subset,
        spec.offset,
        tuple(spec.required),
    )
    results, source = _compile_requests(requests, source, spec.env)

    contrasts = _resolve_contrast_labels(spec.contrasts, terms)
    variables_by_role: dict[str, list[Variable]] = defaultdict(list)
    for request, result in zip(requests, results, strict=True):
        contrast = contrasts.get(request.label) if contrasts and request.role == "term" else None
        if type(result) is Variable and contrast is None:
            variables_by_role[request.role].append(result)
            continue
        if request.role in ARRAY_ARGUMENT_COLUMNS and not isinstance(result, Expr | Variable):
            result, source = _expand_constant(request, result, source)
        with source.annotate_errors():
            variables_by_role[request.role].append(build_variable(request, result, contrast))
    response, weights, subset = [
        variables_by_role[role][0] if role in variables_by_role else None for role in ("response", "weights", "subset")
    ]
    offsets, required = tuple(variables_by_role["offset"]), tuple(variables_by_role["required"])
    term_variables, group_variables = iter(variables_by_role["term"]), variables_by_role["absorbed"]
    variables = tuple(islice(term_variables, len(terms.variables)))
    absorbed = _learn_absorbed(terms, group_variables, source)
    random = _learn_random_factors(random_blocks, term_variables, group_variables, source) if random_blocks else ()
    required += tuple(term_variables)  # those of the instruments
    design = Design(
        terms, variables, response, offsets, weights, subset, required, spec.na_action, absorbed, random=random
    )
    return design, source


@lru_cache(maxsize=256)
def _plan_variables(
    terms: Terms,
    family: str | None,
    is_mixed: bool,
    allows_smooths: bool,
    weights: str | None,
    subset: str | None,
    offset: str | None,
    required: tuple[str, ...],
) -> tuple[tuple[VariableRequest, ...], Mapping[Group, Sequence[Terms]]]:
    """Return the expressions to compile, in order, and the random-effect blocks by group. No data is needed."""
    if not is_mixed:
        check_no_random_terms(terms, family not in (None, "gaussian"), allows_smooths)
    random_blocks = expand_random_terms(terms)
    requests = [
        VariableRequest(
            "term",
            label,
            node if part.has_constant else _retain_first_level(node),
            terms.text,
            is_smooth=allows_smooths and is_smooth_call(node),
        )
        for part in (terms, *(block for blocks in random_blocks.values() for block in blocks))
        for label, node in zip(part.variable_labels, part.variables, strict=True)
    ]
    instrument_nodes = () if terms.instruments is None else terms.instruments.variables
    if instrument_nodes and (family is not None or is_mixed):
        message = "instruments are fitted only by lm, by two-stage least squares."
        raise FormulaError(message, terms.text, instrument_nodes[0].span)
    requests += [VariableRequest("term", format_label(node), node, terms.text) for node in instrument_nodes]
    requests += [VariableRequest("offset", format_label(node), node, terms.text) for node in terms.offsets]
    binomial = family in ("binomial", "quasibinomial")
    if terms.response is not None:
        requests += [
            VariableRequest("response", deparse_expression(terms.response), terms.response, terms.text, binomial)
        ]
    arguments = [("weights", weights), ("subset", subset), ("offset", offset)]
    arguments += [("required", text) for text in required]
    requests += [_parse_argument(role, text) for role, text in arguments if text is not None]
    requests += [
        VariableRequest("absorbed", format_label(n), _strip_factor_call(n), terms.text)
        for factor in (*terms.absorbed, *random_blocks)
        for n in factor
    ]
    return tuple(requests), random_blocks


def _retain_first_level(node: Node) -> Node:
    """Return `node` as written for a model with no constant, in which `i(g)` has a column for every level."""
    if isinstance(node, Call) and node.function == "i" and len(node.arguments) == 1:
        return replace(node, arguments=(*node.arguments, parse_expression("FALSE")), names=(*node.names, "ref"))
    return node


def _strip_factor_call(node: Node) -> Node:
    """Return `node` without an outer factor() call, which after the bar would only limit the number of levels."""
    match node:
        case Call("factor" | "as.factor" | "C", (inner,), (None,)):
            return inner
    return node


def _learn_absorbed(terms: Terms, variables: Sequence[Variable], source: Source) -> tuple[AbsorbedFactor, ...]:
    if not terms.absorbed:
        return ()
    remaining = iter(variables)
    numeric_labels = {variable.label for variable in variables if isinstance(variable.expr.prototype, np.ndarray)}
    factors = [tuple(next(remaining) for _ in factor) for factor in terms.absorbed]
    groupings = _learn_groupings(factors, source)
    for nodes, grouping in zip(terms.absorbed, groupings, strict=True):
        for node, levels in zip(nodes, grouping.levels, strict=True):
            if _strip_factor_call(node) is node and format_label(node) in numeric_labels and (levels.numbers % 1).any():
                raise _build_fractional_error(node, terms)
    return tuple(
        AbsorbedFactor(name, tuple(map(_allow_new_levels, factor)), grouping)
        for name, factor, grouping in zip(terms.absorbed_labels, factors, groupings, strict=True)
    )


def _learn_groupings(factors: Sequence[Sequence[Variable]], source: Source) -> list[CrossedLevels]:
    """Return the observed combinations of the variables of each of `factors`."""
    learners = (learn_crossed_levels({variable.label: variable.expr for variable in factor}) for factor in factors)
    with np.errstate(all="ignore"), source.annotate_errors():
        return list(run_passes(run_concurrently(learners), source.reduce, _evaluate_in_block))


def _learn_random_factors(
    blocks: Mapping[Group, Sequence[Terms]],
    effect_variables: Iterator[Variable],
    variables: Sequence[Variable],
    source: Source,
) -> tuple[RandomFactor, ...]:
    """Return a factor for each group in `blocks`. `variables` are those of the groups, in that order."""
    remaining = iter(variables)
    factors = [tuple(islice(remaining, len(group))) for group in blocks]
    return tuple(
        RandomFactor(
            format_group_label(group),
            tuple(map(_allow_new_levels, factor)),
            grouping,
            tuple(Design(block, tuple(islice(effect_variables, len(block.variables)))) for block in blocks[group]),
        )
        for group, factor, grouping in zip(blocks, factors, _learn_groupings(factors, source), strict=True)
    )


def _build_fractional_error(node: Node, terms: Terms) -> FormulaError:
    """Return the error for a continuous variable after the bar, which usually indicates an `ivreg` formula."""
    name = format_label(node)
    return FormulaError(
        f"{name} has fractional values, but the terms after the bar are factors to absorb, not instruments. "
        f"To absorb one level for each distinct value, write factor({name}). For instruments, write y ~ w | x ~ z.",
        terms.text,
        node.span,
    )


def _allow_new_levels(variable: Variable) -> Variable:
    """Return `variable` with a categorical column read as text, so that unseen levels in new data are not an error."""
    if isinstance(variable.expr.transform, ColumnReference) and isinstance(variable.expr.prototype, Factor):
        return Variable(variable.label, replace(variable.expr, prototype=Text(variable.expr.prototype.codes, ())))
    return variable


def learn_weights(text: str, source: Source, env: Mapping[str, object]) -> Variable:
    """Return the variable for a standalone weights expression `text`, as `predict` needs for new rows."""
    request = _parse_argument("weights", text)
    (result,), _ = _compile_requests([request], source, env)
    return build_variable(
        request, result if isinstance(result, Expr | Variable) else _expand_constant(request, result, source)[0], None
    )


def attach_argument(role: str, value: object, source: Source) -> tuple[str | None, Source]:
    """Return the expression for the argument `role`, and `source` with `value` attached if it is an array."""
    if value is None or isinstance(value, str):
        return None if value == "NULL" else value, source
    if role == "subset" and _is_integer_array(value):
        value = _convert_positions_to_mask(np.asarray(value), source, index_base=0)
    return f"`{ARRAY_ARGUMENT_COLUMNS[role]}`", source.attach_column(ARRAY_ARGUMENT_COLUMNS[role], value)


def _is_integer_array(value: object) -> bool:
    if getattr(getattr(value, "dtype", None), "kind", None) == "b":  # avoids computing a lazy mask
        return False
    return hasattr(value, "__len__") and np.asarray(value).dtype.kind in "iu"


def _parse_argument(role: str, text: str) -> VariableRequest:
    node = parse_expression(text)
    return VariableRequest(
        role, role if node == Name(ARRAY_ARGUMENT_COLUMNS.get(role, "")) else deparse_expression(node), node, text
    )


def _compile_requests(
    requests: Sequence[VariableRequest], source: Source, env: Mapping[str, object]
) -> tuple[list[Any], Source]:
    """Return each request's shared `Variable`, or else its learned expression or constant, and the selected source."""
    names = source.names
    available = set(names)
    source = source.select(
        tuple({name: 0 for request in requests for name in request.variable_names if name in available})
    )
    budget, makes_text = ConstantBudget(10 * LEVEL_LIMIT.get()), source.converts_objects_to_text

    def learn_variable(request: VariableRequest) -> PassGenerator[Expr | ConstantValue]:
        result = yield from (compile_smooth if request.is_smooth else compile_node)(
            request.node, CompileScope(request.text, source.prototypes, names, env, budget)
        )
        if (
            (request.role == "term" or request.is_binomial)
            and isinstance(result, Expr)
            and isinstance(result.prototype, Text)
        ):
            return (yield from learn_implicit_factor(result, makes_text))
        return result

    with np.errstate(all="ignore"), source.annotate_errors():
        prototypes = source.prototypes
        results: list[Any] = [
            request.shared_variable
            if request.dependencies and request.dependencies.are_satisfied(prototypes, env)
            else None
            for request in requests
        ]
        if indices := [index for index, result in enumerate(results) if result is None]:
            learners = run_concurrently([learn_variable(requests[index]) for index in indices])
            for index, result in zip(indices, run_passes(learners, source.reduce, _evaluate_in_block), strict=True):
                results[index] = result
    return results, source


def _evaluate_in_block(expr: Expr | ConstantValue, block: Block) -> object:
    if not isinstance(expr, Expr):
        raise TransregError(f"a registered transform needs a column to learn from, but was given {expr!r}.")
    return evaluate_expression(expr, block.columns)


def _expand_constant(request: VariableRequest, constant: ConstantValue, source: Source) -> tuple[Expr, Source]:
    """Return a per-row expression for an argument that names no column: a number, a vector or R's row numbers."""
    if request.role != "subset" and isinstance(constant, float):
        return Expr(Constant(constant), (), as_value(constant)), source
    values = np.atleast_1d(np.array(constant))
    if values.dtype.kind not in "fb":
        raise request.build_error(f"{request.role} must name a column or give a value for each row.")
    if request.role == "subset" and values.dtype.kind == "f":
        values = _convert_positions_to_mask(values, source, index_base=1)
    elif request.role == "subset" and 1 < len(values) < (source.size or 0):
        values = np.resize(values, source.size or 0)  # R recycles a short logical vector
    name = ARRAY_ARGUMENT_COLUMNS[request.role]
    source = source.attach_column(name, constant if isinstance(constant, bool) else values).select(
        (*source.prototypes, name)
    )
    return Expr(ColumnReference(name), (), source.prototypes[name]), source


def _convert_positions_to_mask(positions: Any, source: Source, index_base: int) -> Any:
    """Return the row mask for `positions`. `index_base` is 0 for arrays, and 1 for R expressions.

    As in R, negative positions in an expression exclude rows.
    """
    if source.size is None:
        raise DataError('row numbers need data that is in memory. Give subset a condition, such as "x > 0".')
    is_exclusion = index_base == 1 and bool((positions < 0).all())
    indices = (-positions if is_exclusion else positions) - index_base
    if not ((indices >= 0) & (indices < source.size) & (indices == np.floor(indices))).all():
        raise DataError(f"the row numbers in subset must be from {index_base} to {source.size - 1 + index_base}.")
    if not is_exclusion and len(np.unique(indices)) < len(indices):
        raise DataError("subset repeats a row number. Use True and False to mark rows, or resample the data itself.")
    mask = np.full(source.size, is_exclusion)
    mask[indices.astype(np.intp)] = not is_exclusion
    return mask


def _resolve_contrast_labels(contrasts: Mapping[str, Contrast], terms: Terms) -> dict[str, Contrast]:
    """Return `contrasts` keyed by the canonical labels of the formula's variables."""
    if not contrasts:
        return {}
    by_label, labels = {}, {*terms.variable_labels, *map(format_label, terms.removed)}
    for key, contrast in contrasts.items():
        name = key if key in labels else format_label(Name(key))
        if name not in labels and ("(" in key or "`" in key):
            name = format_label(parse_expression(key))
        if name not in labels:
            raise TransregError(
                f"contrasts names {key}, which is not a variable of the formula."
                f"{suggest_name(key, terms.variable_labels)} Write it as it is in the formula, such as factor(g)."
            )
        by_label[name] = contrast
    return by_label


def _check_removed_terms(terms: Terms, source: Source, env: Mapping[str, object]) -> None:
    """Raise FormulaError if a removed name is unknown. A misspelt `. - z` would otherwise silently keep z."""
    available = {*source.names, *env} if terms.removed else set()
    for node in terms.removed:
        if isinstance(node, Name) and node.name not in available:
            message = f"there is no column named {node.name}.{suggest_name(node.name, source.names)}"
            raise FormulaError(message, terms.text, node.span)
