"""Compilation of a syntax tree to an expression, learning every data-dependent constant."""

import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import cast

from transreg.columns import EXACT_INTEGER_LIMIT, Contrast, Factor, Text, Value
from transreg.errors import FormulaError, TransregError, format_list, suggest_name
from transreg.formula import deparse_expression
from transreg.formula.ast import BLANK, Call, Chain, Keyword, Name, Node, Number, Parens, String, Unary, get_children
from transreg.passes.scheduler import PassGenerator, measure, run_concurrently
from transreg.transforms.arguments import Argument, describe_expression
from transreg.transforms.constants import format_not_rowwise_message
from transreg.transforms.conversions import NonNumericTextStatistic, format_quoted_values, is_text_column
from transreg.transforms.environment import convert_to_constant, learn_env_call
from transreg.transforms.expression import (
    ColumnReference,
    ConstantValue,
    Expr,
    NonNumericError,
    Transform,
    apply_transform,
    bind_transform,
)
from transreg.transforms.factors import learn_interaction
from transreg.transforms.foreign_function_hints import get_alternative_hint
from transreg.transforms.indexing import INVALID_INDEXING_MESSAGE
from transreg.transforms.indicators import name_level_indicators
from transreg.transforms.matrices import bind_columns
from transreg.transforms.names import (
    CONSTANTS,
    KEYWORD_VALUES,
    SHORT_CONTRASTS,
    depends_on_other_rows,
    get_registered_name,
)
from transreg.transforms.operators import ARITHMETIC, Arithmetic, Logic, Not, apply_binary_operator
from transreg.transforms.registry import FUNCTIONS, OMITTED
from transreg.transforms.rowwise import Rowwise

Leaf = Name | Number | String | Keyword

_OPERATOR_SYNONYMS = {"**": "^", "&&": "&", "||": "|"}
_CONSTANT_ONLY_FUNCTIONS = ("sort", "rev", "unique", "diff", "cumsum")
_MAX_CHAINED_COMPARISONS = 20  # consecutive comparisons or %in%, each of which adds a level of recursion
_MAX_QUOTED_CHARACTERS = 80  # longer source text is truncated in error messages
_ENV_HINT = "A function of your own can be passed in env."
_CELLS_PER_LABEL = 10  # a label costs about as much as this many matrix cells


@dataclass
class ConstantBudget:
    """The number of constants and labels that may still be created, over all the vectors of a formula."""

    remaining: int = 1_000_000


@dataclass(frozen=True)
class CompileScope:
    """The names visible to the formula `text`.

    `columns` has the prototypes of the columns that were read, and `names` has every column name of the data.
    """

    text: str
    columns: Mapping[str, Value]
    names: tuple[str, ...]
    env: Mapping[str, object]
    budget: ConstantBudget = field(default_factory=ConstantBudget)


def compile_node(node: Node, scope: CompileScope) -> PassGenerator[Expr | ConstantValue]:
    """Return `node` as an `Expr`, or as a constant if it depends on no row."""
    if isinstance(node, Leaf):
        return _compile_leaf(node, scope)
    return _charge_budget((yield from _compile_operation(node, scope)), node, scope)


def _charge_budget(result: Argument, node: Node, scope: CompileScope) -> Argument:
    """Return `result`, the value of `node`, after subtracting its constants and labels from the scope's budget."""
    scope.budget.remaining -= _count_constants(result)
    if scope.budget.remaining < 0:
        message = "the formula makes too many constants, levels and columns. Compute some of them in the data first."
        raise FormulaError(message, scope.text, node.span)
    return result


def _count_constants(value: Argument) -> int:
    if isinstance(value, Expr):
        return 0 if isinstance(value.transform, ColumnReference) else len(getattr(value.prototype, "labels", ()))
    if isinstance(value, Contrast):
        return sum(map(len, value.matrix)) // _CELLS_PER_LABEL
    return len(value) if isinstance(value, tuple) else 0


def _compile_leaf(node: Leaf, scope: CompileScope) -> Argument:
    match node:
        case Name(name) if name in scope.columns:
            return Expr(ColumnReference(name), (), scope.columns[name])
        case Name():
            return _charge_budget(_resolve_constant(node, scope), node, scope)
        case Number():
            return node.value if node.value >= EXACT_INTEGER_LIMIT else float(node.value)
        case String():
            return node.value
    return KEYWORD_VALUES.get(node.word, math.nan)


def _compile_operation(node: Call | Chain | Unary | Parens, scope: CompileScope) -> PassGenerator[Argument]:
    if isinstance(node, Parens):
        return (yield from compile_node(node.inner, scope))
    if isinstance(node, Call):
        _check_function(node, scope)
    children = get_children(node)
    if all(isinstance(child, Leaf) for child in children):  # no argument needs a pass, so none needs a generator
        values = [_compile_leaf_argument(node, k, cast(Leaf, child), scope) for k, child in enumerate(children)]
    else:
        values = yield from run_concurrently(
            _compile_argument(node, k, child, scope) for k, child in enumerate(children)
        )
    try:
        if isinstance(node, Call):
            return (yield from _compile_call(node, values, scope))
        if isinstance(node, Unary):
            return _compile_unary(node, values[0])
        if node.operators[0] == ":" and all(map(_is_categorical, values)):
            return (yield from learn_interaction(*values, sep=":", lex_order=True))
        return _compile_chain(node, values)
    except TransregError as error:
        hint = (yield from _learn_non_numeric_hint(values)) if isinstance(error, NonNumericError) else ""
        call_text = " ".join(scope.text[slice(*node.span)].split())
        call_text = (
            call_text if len(call_text) <= _MAX_QUOTED_CHARACTERS else f"{call_text[:_MAX_QUOTED_CHARACTERS]} ..."
        )
        raise FormulaError(f"in {call_text}, {error}{hint}", scope.text, node.span) from error.__cause__


def _compile_argument(parent: Node, position: int, node: Node, scope: CompileScope) -> PassGenerator[Argument]:
    if isinstance(node, Leaf):
        return _compile_leaf_argument(parent, position, node, scope)
    return (yield from compile_node(node, scope))


def _compile_leaf_argument(parent: Node, position: int, node: Leaf, scope: CompileScope) -> Argument:
    # As in R, C(g, treatment) means the contrast even when a column has that name.
    if isinstance(node, Name) and node.name in SHORT_CONTRASTS and isinstance(parent, Call):
        keyword = parent.names[position]
        if get_registered_name(parent.function) == "C" and ("contr".startswith(keyword) if keyword else position > 0):
            return SHORT_CONTRASTS[node.name]
    return _compile_leaf(node, scope)


def _resolve_constant(node: Name, scope: CompileScope) -> Argument:
    name = node.name
    if name in scope.env:
        try:
            return convert_to_constant(name, scope.env[name])
        except TransregError as error:
            raise FormulaError(str(error), scope.text, node.span) from None
    if name in CONSTANTS:
        return CONSTANTS[name]
    columns = [
        column_name if column_name.replace(".", "_").isidentifier() else f"`{column_name}`"
        for column_name in map(str, scope.names)
    ]
    hint = suggest_name(name, [*columns, *map(str, scope.env)])
    hint = hint or (f" The columns are {format_list(columns)}." if columns else " The data has no columns.")
    raise FormulaError(f"there is no column named {name}.{hint}", scope.text, node.span)


def _check_function(node: Call, scope: CompileScope) -> None:
    """Raise a `FormulaError` with a hint unless `node` calls a registered function or one in `scope.env`."""
    name = node.function
    match node:
        case Call("[", (Name(indexed_name), *_)) if indexed_name not in {*scope.columns, *scope.env, *CONSTANTS}:
            # The user indexed a data frame, as in df["x"].
            raise FormulaError(INVALID_INDEXING_MESSAGE, scope.text, node.span)
        case Call("which") if name not in scope.env:
            message = 'a formula has no which. Write the condition itself, as in subset="x > 0".'
            raise FormulaError(message, scope.text, node.span)
    if callable(scope.env.get(name)) or get_registered_name(name) in FUNCTIONS or get_registered_name(name) == "cbind":
        return
    if depends_on_other_rows(name):
        raise FormulaError(format_not_rowwise_message(name), scope.text, node.span)
    first_argument = deparse_expression(node.arguments[0]) if node.arguments else "x"
    is_variable = name in scope.names or name in scope.env
    if not is_variable and (
        alternative := get_alternative_hint(
            name, first_argument if len(first_argument) <= _MAX_QUOTED_CHARACTERS else "x"
        )
    ):
        raise FormulaError(f"the function {name} is not offered. {alternative} {_ENV_HINT}", scope.text, node.span)
    candidates = [*FUNCTIONS, "cbind", *(str(key) for key, value in scope.env.items() if callable(value))]
    module, dot, _ = name.partition(".")
    if module in ("np", "numpy", "math"):
        candidates = [
            module + dot + function
            for function in candidates
            if get_registered_name(module + dot + function) in FUNCTIONS
        ]
    hint = f" To multiply, write {name} * (...)." if name in scope.names else suggest_name(name, candidates)
    raise FormulaError(f"there is no function named {name}.{hint} {_ENV_HINT}", scope.text, node.span)


def _compile_call(node: Call, values: list[Argument], scope: CompileScope) -> PassGenerator[Argument]:
    if callable(env_function := scope.env.get(node.function)):
        return (yield from learn_env_call(node.function, env_function, values, node.names))
    name = get_registered_name(node.function)
    if name == "cbind":
        pairs = zip(node.names, node.arguments, strict=True)
        return bind_columns(
            values, [keyword or (argument.name if isinstance(argument, Name) else "") for keyword, argument in pairs]
        )
    if name in _CONSTANT_ONLY_FUNCTIONS and any(isinstance(value, Expr) for value in values):
        raise TransregError(format_not_rowwise_message(name))
    function = FUNCTIONS[name]
    blank = None if name == "[" else OMITTED
    supplied = [
        blank if type(argument) is Keyword and argument == BLANK else value
        for argument, value in zip(node.arguments, values, strict=True)
    ]
    leading, named = function.match_arguments(supplied, [None] * len(values) if name == "c" else node.names)
    result = function.learn(*leading, **named)
    if name == "i":  # its columns are named after the text of its arguments
        _, nodes = function.match_arguments(node.arguments, node.names)
        texts = [deparse_expression(nodes[parameter]) for parameter in ("factor_var", "var") if parameter in nodes]
        return name_level_indicators((yield from result), texts)
    if isinstance(result, Generator):
        result = yield from result
    if isinstance(result, Transform):
        ordered = [*leading, *(named[key] for key in function.positional + function.keyword_only if key in named)]
        if not (columns := [value for value in ordered if isinstance(value, Expr)]):
            raise TransregError("this needs a column of the data, but was given only constants.")
        return bind_transform(result, *columns)
    return result if isinstance(result, Expr) else convert_to_constant(f"the result of {name}", result)


def _is_categorical(value: Argument) -> bool:
    return isinstance(value, Expr) and isinstance(value.prototype, Text | Factor)


def _compile_unary(node: Unary, value: Argument) -> Argument:
    if node.operator == "+":
        return apply_transform(Arithmetic(()), value)
    if node.operator == "-" and type(value) is int:  # a long integer, which arithmetic would round
        return -value
    return apply_transform(Not() if node.operator == "!" else Rowwise("negate"), value)


def _compile_chain(node: Chain, values: list[Argument]) -> Argument:
    operators = [_OPERATOR_SYNONYMS.get(operator, operator) for operator in node.operators]
    if operators[0] in ("&", "|"):
        return apply_transform(Logic(operators[0]), *values)
    if sum(operator not in ARITHMETIC for operator in operators) > _MAX_CHAINED_COMPARISONS:
        raise TransregError(f"at most {_MAX_CHAINED_COMPARISONS} comparisons can follow one another.")
    result, operands = values[0], iter(values[1:])
    for is_arithmetic, group in groupby(operators, ARITHMETIC.__contains__):
        consecutive = tuple(group)
        if is_arithmetic:
            result = apply_transform(Arithmetic(consecutive), result, *(next(operands) for _ in consecutive))
        else:
            for operator in consecutive:
                result = apply_binary_operator(operator, result, next(operands))
    return result


def _learn_non_numeric_hint(values: list[Argument]) -> PassGenerator[str]:
    """Return a sentence on why the first text column among `values` is not numeric, or "" if there is none."""
    for value in values:
        if isinstance(value, Expr) and is_text_column(value):
            _, non_numeric = yield from measure(NonNumericTextStatistic(), value)
            if non_numeric:
                return (
                    f" {describe_expression(value)} has values that are not numbers, such as "
                    f"{format_quoted_values(non_numeric)}."
                )
            return f" {describe_expression(value)} holds numbers stored as text, which as.numeric() converts."
    return ""
