"""An expression to compile for a role in the model, and the validation of its type for that role."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from transreg.columns import Contrast, Factor, Logical, Matrix, Text, describe_kind
from transreg.errors import FormulaError
from transreg.formula import (
    Node,
)
from transreg.formula.ast import list_variable_names
from transreg.matrix.design import Variable
from transreg.passes.scheduler import run_passes
from transreg.transforms import CompileScope, compile_node
from transreg.transforms.expression import ConstantValue, Expr
from transreg.transforms.stateless import Dependencies, find_dependencies

_TREATMENT, _POLYNOMIAL = Contrast("contr.treatment"), Contrast("contr.poly")


@dataclass(frozen=True, eq=False)
class VariableRequest:
    """An expression to compile, with its `role` in the model and the source `text` for error messages."""

    role: str
    label: str
    node: Node
    text: str
    is_binomial: bool = False  # a response that may be categories, or two columns of counts
    is_smooth: bool = False

    @cached_property
    def variable_names(self) -> tuple[str, ...]:
        return list_variable_names(self.node)

    @cached_property
    def dependencies(self) -> Dependencies | None:
        return find_dependencies(self.node)

    @cached_property
    def shared_variable(self) -> Variable:
        """The variable of every fit that satisfies `dependencies`. It is compiled on empty columns."""
        scope = CompileScope(self.text, dict.fromkeys(self.variable_names, np.empty(0)), self.variable_names, {})
        expr = run_passes(compile_node(self.node, scope), _reject_pass, _reject_pass)
        return build_variable(self, expr, None)

    def build_error(self, message: str) -> FormulaError:
        return FormulaError(message, self.text, self.node.span)


def _reject_pass(*_: object) -> None:
    raise AssertionError("a stateless expression requested a pass over the rows")


def build_variable(
    request: VariableRequest, expr: Variable | Expr | ConstantValue, contrast: Contrast | None
) -> Variable:
    """Return the variable for `expr`. Raise FormulaError if its type does not suit the role of `request`."""
    expr = expr.expr if isinstance(expr, Variable) else expr
    if not isinstance(expr, Expr):
        raise request.build_error(
            f"{request.label} does not depend on any column. Put its values in the data as a column."
        )
    prototype = expr.prototype
    if request.role == "term":
        if isinstance(prototype, Logical):
            return Variable(request.label, expr, ("FALSE", "TRUE"), contrast or _TREATMENT)
        if isinstance(prototype, Factor):
            default = _POLYNOMIAL if prototype.ordered else _TREATMENT
            return Variable(request.label, expr, prototype.labels, contrast or prototype.contrast or default)
        if contrast is not None:
            raise request.build_error(
                f"contrasts apply to factors, and {request.label} holds numbers. Use factor({request.label})."
            )
    elif request.role == "absorbed":
        if isinstance(prototype, Matrix):
            raise request.build_error(
                f"an absorbed factor must be one column of labels, but {request.label} is a matrix."
            )
    elif request.role == "subset":
        if not isinstance(prototype, Logical):
            raise request.build_error(
                f'subset must be TRUE or FALSE for each row, as in "x > 0", but holds {describe_kind(prototype)}.'
            )
    elif request.role == "response" and isinstance(prototype, Text | Factor):
        if not request.is_binomial:
            raise request.build_error(
                f"the response must be numbers, but {request.label} holds "
                f"{describe_kind(prototype)}{_describe_first_label(prototype)}. "
                'For two categories, use glm(..., family="binomial"). If these are numbers, convert the column.'
            )
    elif request.role == "response" and isinstance(prototype, Matrix) and len(prototype.labels) > 1:
        if not request.is_binomial or len(prototype.labels) > 2:
            raise request.build_error(
                f"the response must be one column, but {request.label} has {len(prototype.labels)}. Fit a model for "
                f"each, "
                'or for cbind(successes, failures) use glm(..., family="binomial").'
            )
    elif request.role != "required":
        if isinstance(prototype, Text | Factor):
            raise request.build_error(
                f"the {request.role} must be numbers, but {request.label} holds {describe_kind(prototype)}"
                f"{_describe_first_label(prototype)}. Convert the column, or compare it with a value as in I(g == 'a')."
            )
        if isinstance(prototype, Matrix) and len(prototype.labels) > 1:
            raise request.build_error(
                f"the {request.role} must be one column, but {request.label} has {len(prototype.labels)}."
            )
    return Variable(request.label, expr)


def _describe_first_label(prototype: Text | Factor) -> str:
    return f", such as {prototype.labels[0]!r}" if prototype.labels else ""
