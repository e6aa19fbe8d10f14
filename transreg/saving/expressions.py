"""A learned expression as steps in postfix order. A step has a transform's tag, its state and its input count."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec

from transreg.columns import Factor, Matrix, Text, Value, is_missing
from transreg.saving.records import Index, Record, to_json_value, validate
from transreg.saving.transforms import TRANSFORM_RECORDS
from transreg.saving.user_code import EnvFunctionRecord, UserTransformRecord, iter_subclasses
from transreg.transforms.compile import ConstantBudget
from transreg.transforms.environment import EnvFunction
from transreg.transforms.expression import (
    ColumnReference,
    Constant,
    Expr,
    Transform,
    as_value,
    bind_transform,
    iter_subexpressions,
)

SavedStep = dict[str, Any]  # the keys of _StepHeader, and those of the transform's record

_USER_TRANSFORM_TAG = "registered"
_MAX_EXPRESSION_DEPTH = 200  # evaluation is recursive, and must stay within Python's recursion limit


class _StepHeader(Record, frozen=True):
    step: str
    inputs: Index


@cache
def get_built_in_transforms() -> dict[str, type[Transform]]:
    """Return the built-in transforms that can be saved, by their `saved_as` tag."""
    transform_types: list[type[Transform]] = [*filter(is_built_in, iter_subclasses(Transform))]
    return {transform_type.saved_as: transform_type for transform_type in transform_types}


def is_built_in(transform_type: type[Transform]) -> bool:
    """Return whether `transform_type` belongs to this package and has a tag. A user's subclass of one does not."""
    return transform_type.__module__.startswith("transreg.") and bool(transform_type.saved_as)


def write_steps(expr: Expr) -> tuple[SavedStep, ...]:
    """Return one step for each node of `expr`, in postfix order."""
    return tuple(_write_step(node.transform, len(node.arguments)) for node in iter_subexpressions(expr))


def read_steps(
    steps: tuple[SavedStep, ...], prototypes: Mapping[str, Value], env: Mapping[str, object], budget: ConstantBudget
) -> Expr:
    """Return the expression that `steps` encode, given a zero-row value for each data column in `prototypes`.

    Steps and their labels are charged to `budget`, as a formula's are, because a small file can imply many labels.
    """
    stack: list[tuple[Expr, int]] = []  # each expression with its depth
    for step in steps:
        state = dict(step)
        header = msgspec.convert({"step": state.pop("step", None), "inputs": state.pop("inputs", 0)}, _StepHeader)
        validate(header.inputs <= len(stack), f"the step {header.step:.40} has too few inputs")
        start = len(stack) - header.inputs
        transform = _read_transform(header.step, state, env)
        expr = _bind_transform(transform, [argument for argument, _ in stack[start:]], prototypes)
        depth = 1 + max((argument_depth for _, argument_depth in stack[start:]), default=0)
        stack[start:] = [(expr, depth)]
        budget.remaining -= 1
        if header.inputs and isinstance(expr.prototype, Text | Factor | Matrix):
            budget.remaining -= len(expr.prototype.labels)
        validate(depth <= _MAX_EXPRESSION_DEPTH, "the steps nest too deeply")
        validate(budget.remaining >= 0, "the steps are too large to compute")
    validate(len(stack) == 1, "the steps must leave exactly one result")
    return stack[0][0]


def _write_step(transform: Transform, input_count: int) -> SavedStep:
    tag = transform.saved_as
    record: Record
    if not is_built_in(type(transform)):
        tag, record = _USER_TRANSFORM_TAG, UserTransformRecord.from_value(transform)
    elif isinstance(transform, EnvFunction):
        record = EnvFunctionRecord.from_transform(transform)
    elif type(transform) in TRANSFORM_RECORDS:
        record = TRANSFORM_RECORDS[type(transform)].from_value(transform)
    else:
        record = Record()
    header = {"step": tag, "inputs": input_count} if input_count else {"step": tag}
    return {**header, **to_json_value(record)}


def _read_transform(tag: str, state: SavedStep, env: Mapping[str, object]) -> Transform:
    if tag == _USER_TRANSFORM_TAG:
        return msgspec.convert(state, UserTransformRecord).to_value()
    if tag == EnvFunction.saved_as:
        return msgspec.convert(state, EnvFunctionRecord).to_transform(env)
    validate(tag in get_built_in_transforms(), f"there is no step named {tag:.40} in this release")
    transform_type = get_built_in_transforms()[tag]
    if transform_type not in TRANSFORM_RECORDS:
        validate(not state, f"the step {tag} takes no state")
        return transform_type()
    transform: Transform = msgspec.convert(state, TRANSFORM_RECORDS[transform_type]).to_value()
    return transform


def _bind_transform(transform: Transform, arguments: list[Expr], prototypes: Mapping[str, Value]) -> Expr:
    """Return `transform` bound to `arguments`. Binding evaluates zero rows, which tests its state and input types."""
    if isinstance(transform, ColumnReference) and not arguments:
        return Expr(transform, (), prototypes[transform.name])
    if isinstance(transform, Constant) and not arguments:
        return Expr(transform, (), as_value(transform.value))
    message = f"the state of {transform.saved_as or 'a transform'} is inconsistent with its inputs"
    validate(transform.has_valid_state(*(argument.prototype for argument in arguments)), message)
    expr = bind_transform(transform, *arguments)
    if isinstance(expr.prototype, Matrix):
        validate(len(expr.prototype.labels) == len(expr.prototype.values) > 0, message)
    validate(len(is_missing(expr.prototype)) == 0, message)
    return expr
