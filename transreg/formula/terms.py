"""A formula as an ordered list of terms."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from transreg.errors import FormulaError
from transreg.formula.algebra import DOT, DotDefinition, TermExpansion, is_offset, is_random_term, list_leaves
from transreg.formula.ast import Chain, Formula, Name, Node, Parens, list_variable_names, walk_tree
from transreg.formula.bar import AbsorbedFactors, expand_absorbed_factors, split_at_bar
from transreg.formula.deparse import deparse_expression, format_label, format_term, join_sides
from transreg.formula.instruments import InstrumentClause, TermNodes, split_instrument_clause
from transreg.formula.parse import parse_formula


@dataclass(frozen=True)
class Terms:
    """An expanded formula. Each term is a tuple of ascending indices into `variables`, and spans index `text`.

    `removed` holds the variables that are named but used by no term, and `notes` the warnings for the caller to emit.
    `absorbed` holds the factors after the bar. They span the constant, so the intercept then has no column.
    `instruments` marks some of `terms` as endogenous, and holds their instruments.
    `random` holds the random-effect terms, such as `1 | g`, which are not among `terms`.

    >>> from transreg.formula import parse_formula
    >>> terms = expand_terms(parse_formula("y ~ a*b - a"))
    >>> terms.labels, terms.terms
    (('b', 'a:b'), ((1,), (0, 1)))
    """

    text: str
    response: Node | None
    variables: tuple[Node, ...]
    terms: tuple[tuple[int, ...], ...]
    intercept: bool
    offsets: tuple[Node, ...]
    removed: tuple[Node, ...] = ()
    notes: tuple[str, ...] = ()
    dot_columns: tuple[str, ...] = ()  # the columns that `.` expanded to
    absorbed: AbsorbedFactors = ()
    random: tuple[Chain, ...] = ()
    instruments: InstrumentClause | None = None

    def __hash__(self) -> int:
        return hash(self.text)  # equal terms have equal text, and hashing the syntax trees would visit every node

    @property
    def has_constant(self) -> bool:
        """Whether the model spans a constant, through its intercept or its absorbed factors."""
        return self.intercept or bool(self.absorbed)

    @property
    def absorbed_labels(self) -> tuple[str, ...]:
        return tuple(":".join(map(format_label, factor)) for factor in self.absorbed)

    @property
    def term_nodes(self) -> tuple[TermNodes, ...]:
        return tuple(tuple(self.variables[index] for index in term) for term in self.terms)

    @property
    def bar_suffix(self) -> str:
        """The text, such as ` | a + b | x ~ z`, that gives a formula these absorbed factors and instruments."""
        clauses = [" + ".join(":".join(map(format_term, factor)) for factor in self.absorbed)]
        if self.instruments and (endogenous := tuple(filter(self.instruments.is_endogenous, self.term_nodes))):
            clauses.append(self.instruments._replace(endogenous=endogenous).to_text())
        return "".join(f" | {clause}" for clause in clauses if clause)

    @cached_property
    def variable_labels(self) -> tuple[str, ...]:
        """R's name for each variable."""
        return tuple(map(format_label, self.variables))

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """R's name for each term."""
        return tuple(":".join(self.variable_labels[i] for i in term) for term in self.terms)

    @cached_property
    def term_texts(self) -> tuple[str, ...]:
        """Each term in formula syntax, which differs from its label for a term such as `x:(z > 0)`."""
        variables = tuple(map(format_term, self.variables))
        return tuple(":".join(variables[i] for i in term) for term in self.terms)

    def to_text(self) -> str:
        """Return the formula with every term expanded, as R's `update` does."""
        pairs = zip(self.term_texts, self.term_nodes, strict=True)
        exogenous = (text for text, term in pairs if not (self.instruments and self.instruments.is_endogenous(term)))
        right = " + ".join((*exogenous, *map(format_term, (*self.random, *self.offsets)))) or "1"
        return join_sides(self.response, (right if self.has_constant else f"{right} - 1") + self.bar_suffix)

    def format_with_dot_expanded(self) -> str:
        """Return the formula as written, in R's spacing, with `.` replaced by its columns."""
        formula = parse_formula(self.text)
        right = _substitute_dot(formula.right, self.dot_columns) if self.dot_columns else formula.right
        return join_sides(formula.left, deparse_expression(right))

    def with_terms(self, terms: Iterable[Iterable[int]]) -> Terms:
        """Return a copy with only `terms`. Unused variables move to `removed`, and the others are reindexed."""
        selected_terms = [sorted(term) for term in terms]
        new_indices = {old: new for new, old in enumerate(sorted({i for term in selected_terms for i in term}))}
        return replace(
            self,
            variables=tuple(self.variables[old] for old in new_indices),
            terms=tuple(tuple(new_indices[i] for i in term) for term in selected_terms),
            removed=(*self.removed, *(node for i, node in enumerate(self.variables) if i not in new_indices)),
        )


def has_dot(formula: Formula) -> bool:
    """Return whether `formula` has `.` among its terms, so that they depend on the data's column names.

    >>> from transreg.formula import parse_formula
    >>> has_dot(parse_formula("y ~ . - z")), has_dot(parse_formula("y ~ x"))
    (True, False)
    """
    return DOT in list_leaves(split_instrument_clause(formula)[0].right)


def expand_terms(formula: Formula, columns: tuple[str, ...] = ()) -> Terms:
    """Return the terms of `formula` in R's order. `.` expands to the `columns` not in the response or absorbed.

    >>> from transreg.formula import parse_formula
    >>> expand_terms(parse_formula("log(y) ~ .^2"), ("y", "a", "b")).labels
    ('a', 'b', 'a:b')
    """
    return _expand_cached(formula.text, formula, columns)


@lru_cache(maxsize=256)
def _expand_cached(text: str, formula: Formula, columns: tuple[str, ...]) -> Terms:
    """Implement `expand_terms`. `text` is in the cache key because equal formulas may differ in their spans."""
    formula, instruments = split_instrument_clause(formula)
    formula, after_bar = split_at_bar(formula)
    absorbed = () if after_bar is None else expand_absorbed_factors(after_bar, text)
    used_names = {name for side in (formula.left, after_bar) if side for name in list_variable_names(side)}
    random_terms = (node for node in walk_tree(formula.right) if is_random_term(node)) if columns else ()
    used_names.update(name for term in random_terms for name in list_variable_names(term.operands[-1]))
    clause_nodes = (node for side in instruments or () for term in side for node in term)
    used_names.update(name for node in clause_nodes for name in list_variable_names(node))
    span = next((leaf.span for leaf in list_leaves(formula.right) if leaf == DOT), (0, 0))
    dot_variables = tuple(Name(column, span=span) for column in dict.fromkeys(columns) if column not in used_names)
    terms = expand_with_dot(
        formula, DotDefinition(dot_variables, tuple((i,) for i in range(len(dot_variables)))), absorbed
    )
    return replace(terms, dot_columns=tuple(name.name for name in dot_variables), instruments=instruments)


def expand_first_stage(terms: Terms) -> Terms:
    """Return the terms of all the instruments: the exogenous terms of `terms` and then the excluded instruments."""
    assert terms.instruments is not None
    exogenous = [term for term in terms.term_nodes if not terms.instruments.is_endogenous(term)]
    variables = tuple(dict.fromkeys(node for term in (*exogenous, *terms.instruments.excluded) for node in term))
    indices = (tuple(sorted(map(variables.index, term))) for term in (*exogenous, *terms.instruments.excluded))
    return replace(terms, variables=variables, terms=tuple(sorted(dict.fromkeys(indices), key=len)), instruments=None)


def expand_with_dot(formula: Formula, dot: DotDefinition, absorbed: AbsorbedFactors = ()) -> Terms:
    """Return the terms of `formula`, which has no bar, with `.` defined by `dot`."""
    response = formula.left
    if response is not None:
        _check_response(response, formula.text)
    expansion = TermExpansion(formula, dot)
    terms, notes, variables = sorted(expansion.terms, key=len), tuple(expansion.notes), tuple(expansion.variables)
    if response is not None and frozenset((0,)) in terms:
        terms.remove(frozenset((0,)))
        notes += (f"the response {format_label(response)} is also on the right side, and was dropped from there.",)
    intercept, offsets = expansion.intercept and not absorbed, tuple(expansion.offsets)
    all_variables = Terms(formula.text, response, variables, (), intercept, offsets, notes=notes, absorbed=absorbed)
    random = {i: node for i, node in enumerate(variables) if is_random_term(node) and node is not response}
    selected = all_variables.with_terms(term for term in terms if random.keys().isdisjoint(term))
    return replace(
        selected,
        removed=tuple(node for node in selected.removed if node is not response and not is_random_term(node)),
        random=tuple(node for i, node in random.items() if frozenset((i,)) in terms),
    )


def _substitute_dot(node: Node, columns: tuple[str, ...], needs_parentheses: bool = False) -> Node:
    """Return `node` with `.` replaced by the sum of `columns`, parenthesised if `needs_parentheses`."""
    match node:
        case Name("."):
            column_sum = Chain(tuple(map(Name, columns)), ("+",) * (len(columns) - 1))
            if len(columns) == 1:
                return Name(columns[0])
            return Parens(column_sum) if needs_parentheses else column_sum
        case Chain((before_bar, *after_bar), ("|" | "~", *_) as operators):
            return Chain((_substitute_dot(before_bar, columns), *after_bar), operators)
        case Chain(operands, operators):
            substituted = (
                _substitute_dot(operand, columns, k > 0 or operators[0] != "+") for k, operand in enumerate(operands)
            )
            return Chain(tuple(substituted), operators)
        case Parens(inner):
            return Parens(_substitute_dot(inner, columns))
    return node


def _check_response(response: Node, text: str) -> None:
    for node in walk_tree(response):
        if is_offset(node):
            message = "an offset belongs on the right side, as in y ~ x + offset(z)."
        elif node == DOT:
            message = "a dot on the left only has a meaning in update. Name the response."
        else:
            continue
        raise FormulaError(message, text, node.span)
