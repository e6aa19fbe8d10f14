"""Recognition of expressions that compile to the same tree for any float columns, so that fits can share the tree."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from transreg.columns import Value
from transreg.formula.ast import Call, Chain, Name, Node, Number, Parens, Unary, walk_tree
from transreg.transforms.names import get_registered_name
from transreg.transforms.operators import ARITHMETIC
from transreg.transforms.registry import FUNCTIONS, RegisteredFunction

# Built-in functions whose compilation reads no rows, depends on no setting and emits no warning.
_STATELESS_NAMES = ("I", "abs", "exp", "expm1", "log", "log10", "log1p", "log2", "sqrt", "sin", "cos")
_STATELESS_FUNCTIONS = {name: FUNCTIONS[name] for name in _STATELESS_NAMES}


class Dependencies(NamedTuple):
    """The `columns` of a stateless expression, and each call's name as written, registered name and function."""

    columns: tuple[str, ...]
    calls: tuple[tuple[str, str, RegisteredFunction], ...]

    def are_satisfied(self, prototypes: Mapping[str, Value], env: Mapping[str, object]) -> bool:
        """Return whether all `columns` are plain floats, and neither `env` nor `register` has overridden a function."""
        for name in self.columns:
            if name not in prototypes or type(prototypes[name]) is not np.ndarray:
                return False
        for written_name, name, function in self.calls:
            if written_name in env or FUNCTIONS[name] is not function:
                return False
        return True


def find_dependencies(node: Node) -> Dependencies | None:
    """Return what the compiled `node` depends on, or None unless it is arithmetic and stateless calls on columns."""
    columns, calls = [], []
    for part in walk_tree(node):
        if isinstance(part, Name):
            columns.append(part.name)
        elif isinstance(part, Call) and (name := get_registered_name(part.function)) in _STATELESS_FUNCTIONS:
            calls.append((part.function, name, _STATELESS_FUNCTIONS[name]))
        elif isinstance(part, Chain):
            if any(operator not in ARITHMETIC for operator in part.operators):
                return None
        elif not isinstance(part, Number | Parens | Unary):
            return None
    return Dependencies(tuple(columns), tuple(calls)) if columns else None
