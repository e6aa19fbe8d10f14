"""The syntax tree. Nodes are immutable, and equality ignores their spans in the source text."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from transreg.errors import Span


@dataclass(frozen=True, slots=True)
class _SpannedNode:
    span: Span = field(default=(0, 0), compare=False, repr=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class Name(_SpannedNode):
    """A column or a constant such as `pi` or `T`, without its back-quotes."""

    name: str


@dataclass(frozen=True, slots=True)
class Number(_SpannedNode):
    value: float
    integer: bool = False  # written with the suffix L, as in 3L


@dataclass(frozen=True, slots=True)
class String(_SpannedNode):
    value: str


@dataclass(frozen=True, slots=True)
class Keyword(_SpannedNode):
    """One of R's reserved values: TRUE, FALSE, NA, NULL, Inf or NaN. `word` is empty for an omitted argument."""

    word: str


@dataclass(frozen=True, slots=True)
class Call(_SpannedNode):
    """A function call. `function` is as written: `log`, `np.log` or `splines::ns`.

    `names` has the keyword of each argument, or None for a positional one. As in R, `x[i]` is a call of `[` with the
    arguments x and i.
    """

    function: str
    arguments: tuple[Node, ...]
    names: tuple[str | None, ...]


@dataclass(frozen=True, slots=True)
class Unary(_SpannedNode):
    operator: str  # one of + - !
    operand: Node


@dataclass(frozen=True, slots=True)
class Chain(_SpannedNode):
    """A sequence of operators of equal precedence, applied from left to right. `^` always has exactly two operands.

    The sequence is flat because a binary tree would overflow the stack on a formula with a few hundred terms.
    """

    operands: tuple[Node, ...]
    operators: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Parens(_SpannedNode):
    inner: Node


Node = Name | Number | String | Keyword | Call | Unary | Chain | Parens

BLANK = Keyword("")


@dataclass(frozen=True, slots=True)
class Formula:
    """A parsed formula. Spans point into `text`."""

    left: Node | None
    right: Node
    text: str = field(compare=False)


def get_children(node: Node) -> tuple[Node, ...]:
    match node:
        case Call():
            return node.arguments
        case Chain():
            return node.operands
        case Unary():
            return (node.operand,)
        case Parens():
            return (node.inner,)
    return ()


def walk_tree(node: Node) -> Iterator[Node]:
    """Yield `node` and all its descendants in pre-order."""
    stack = [node]
    while stack:
        yield (current := stack.pop())
        stack.extend(reversed(get_children(current)))


def list_variable_names(node: Node) -> tuple[str, ...]:
    """Return the distinct names in `node`, excluding function names, in order of first occurrence."""
    if isinstance(node, Name):
        return (node.name,)
    return tuple(dict.fromkeys([descendant.name for descendant in walk_tree(node) if isinstance(descendant, Name)]))
