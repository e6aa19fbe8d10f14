"""Marginality between terms: x is a margin of x:g as in R, and also of I(x^2), I(x * z) and hinge(x, 4).

Each transform is expressed as a monomial in atomic expressions. A term's monomial is the product of those of its
variables, and a margin's monomial divides it.
"""

from collections import Counter, defaultdict

from transreg.matrix.design import Design
from transreg.transforms.expression import Expr, Monomial, get_operands

TermKey = frozenset[str]  # the labels of its variables, so that a:b and b:a are one term


def build_term_keys(labels: tuple[str, ...], terms: tuple[tuple[int, ...], ...]) -> list[TermKey]:
    return [frozenset(labels[index] for index in term) for term in terms]


def find_margins(design: Design) -> dict[TermKey, set[TermKey]]:
    """Return, for each term of `design`, the other terms that are its margins."""
    terms = design.terms
    atoms: dict[object, int] = {}
    monomials = [_build_monomial(variable.expr, atoms)[1] for variable in design.variables]
    products = [sum((monomials[index] for index in term[1:]), monomials[term[0]]) for term in terms.terms]
    terms_by_factor: defaultdict[tuple[int, int], set[int]] = defaultdict(set)  # (atom, degree) -> divisible terms
    for position, product in enumerate(products):
        for atom, degree in product.items():
            for lower in range(1, degree + 1):
                terms_by_factor[atom, lower].add(position)
    keys = build_term_keys(terms.variable_labels, terms.terms)
    margins_by_term: dict[TermKey, set[TermKey]] = {key: set() for key in keys}
    for key, product in zip(keys, products, strict=True):
        for multiple in set.intersection(*(terms_by_factor[pair] for pair in product.items())):
            if products[multiple].total() > product.total():
                margins_by_term[keys[multiple]].add(key)
    return margins_by_term


def _build_monomial(expr: Expr, atoms: dict[object, int]) -> tuple[int, Monomial]:
    """Return the id of `expr`, which `atoms` assigns so that equal expressions share one, and its monomial."""
    inner = [_build_monomial(argument, atoms) for argument in expr.arguments]
    # A user's transform may hold arrays, which have a repr but no hash.
    atom_id = atoms.setdefault((repr(expr.transform), *(atom_id for atom_id, _ in inner)), len(atoms))
    pairs = zip(get_operands(expr), inner, strict=True)
    arguments = [degrees if isinstance(operand, Expr) else operand for operand, (_, degrees) in pairs]
    return atom_id, expr.transform.as_monomial(Counter([atom_id]), *arguments)
