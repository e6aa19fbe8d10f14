"""The functions of the formula language, and their compilation to expressions with frozen state."""

from transreg.transforms import (
    aggregates,
    constants,
    conversions,
    cut,
    dates,
    distributions,
    indexing,
    matrices,
    patterns,
    rowwise,
    stateless,
    strings,
)
from transreg.transforms.compile import CompileScope, compile_node
from transreg.transforms.contrasts import as_contrast, build_contrast_matrix
from transreg.transforms.environment import EnvFunction
from transreg.transforms.expression import (
    ColumnReference,
    Constant,
    ConstantValue,
    Expr,
    Transform,
    apply_transform,
    as_numbers,
    bind_transform,
    evaluate_expression,
    get_input_columns,
)
from transreg.transforms.factors import learn_implicit_factor
from transreg.transforms.operators import Arithmetic
from transreg.transforms.poly import RawPoly
from transreg.transforms.powers import BoxCox, Hinge, YeoJohnson
from transreg.transforms.registry import register
from transreg.transforms.rowwise import Rowwise
from transreg.transforms.splines import BSpline, NaturalSpline

__all__ = [
    "Arithmetic",
    "BSpline",
    "BoxCox",
    "ColumnReference",
    "CompileScope",
    "Constant",
    "ConstantValue",
    "EnvFunction",
    "Expr",
    "Hinge",
    "NaturalSpline",
    "RawPoly",
    "Rowwise",
    "Transform",
    "YeoJohnson",
    "aggregates",
    "apply_transform",
    "as_contrast",
    "as_numbers",
    "bind_transform",
    "build_contrast_matrix",
    "compile_node",
    "constants",
    "conversions",
    "cut",
    "dates",
    "distributions",
    "evaluate_expression",
    "get_input_columns",
    "indexing",
    "learn_implicit_factor",
    "matrices",
    "patterns",
    "register",
    "rowwise",
    "stateless",
    "strings",
]
