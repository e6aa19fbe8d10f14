"""Random-effect terms in lme4's syntax, such as `(1 | g)`, `(x || g)` and `(1 | a/b)`."""

from dataclasses import replace

from transreg.errors import FormulaError
from transreg.formula.algebra import DOT, DotDefinition, TermExpansion, is_offset, is_random_term, list_leaves
from transreg.formula.ast import Call, Chain, Formula, Node, Number, Parens
from transreg.formula.bar import split_at_bar
from transreg.formula.deparse import deparse_expression, deparse_formula, format_label
from transreg.formula.parse import parse_formula
from transreg.formula.terms import Terms, expand_with_dot

_NO_DOT = DotDefinition((), ())


type Group = tuple[Node, ...]  # a grouping factor is the interaction of these variables


def format_group_label(group: Group) -> str:
    return ":".join(map(format_label, group))


def expand_random_terms(terms: Terms) -> dict[Group, list[Terms]]:
    """Return each grouping factor of `terms.random` with its blocks of correlated effects.

    `a/b` gives two factors, and each term before `||` is a block of its own.
    """
    blocks_by_group: dict[Group, list[Terms]] = {}
    for term in terms.random:
        effects_node, group_node = _split_random_term(term, terms.text)
        effects = expand_with_dot(Formula(None, effects_node, terms.text), _NO_DOT)
        if not (effects.intercept or effects.terms):
            raise FormulaError(
                "this term has no effect before its bar. Write 1 for an intercept.", terms.text, term.span
            )
        blocks = [effects]
        if term.operators[0] == "||":
            blocks = [effects.with_terms(())] if effects.intercept else []
            blocks += [replace(effects.with_terms([slope]), intercept=False) for slope in effects.terms]
        for group in _expand_groups(group_node, terms.text):
            blocks_by_group.setdefault(group, []).extend(blocks)
    return blocks_by_group


def _split_random_term(term: Chain, text: str) -> tuple[Node, Node]:
    """Return the operands before and after the bar of `term`."""
    if len(term.operands) > 2:
        message = "a random-effect term has one bar. For nested groups write (1 | a/b)."
        raise FormulaError(message, text, term.operands[2].span)
    for leaf in list_leaves(term):
        if leaf == DOT or is_offset(leaf):
            raise FormulaError("a random-effect term cannot contain a dot or an offset.", text, leaf.span)
    effects, group = term.operands
    return effects, group


def _expand_groups(node: Node, text: str) -> list[Group]:
    """Return the grouping factors of `node`. As in lme4, `a/b` gives `b:a` and then `a`."""
    expansion = TermExpansion(Formula(None, node, text), _NO_DOT)
    if not expansion.terms or any(map(is_random_term, expansion.variables)):
        raise FormulaError("a grouping factor must follow the bar, as in (1 | g).", text, node.span)
    is_nested = isinstance(node, Chain) and "/" in node.operators
    groups = [tuple(expansion.variables[i] for i in sorted(term, reverse=is_nested)) for term in expansion.terms]
    return groups[::-1] if is_nested else groups


def enclose_bare_random_term(text: str) -> str:
    """Return the formula `text` with `y ~ x | g` written as `y ~ (x | g)`, which is its meaning in lme4."""
    formula = parse_formula(text)
    before_bar, after_bar = split_at_bar(formula)
    if after_bar is None or expand_with_dot(before_bar, _NO_DOT).random:
        return text
    return deparse_formula(replace(formula, right=Parens(formula.right)))


def check_no_random_terms(terms: Terms, is_glm: bool, has_smooths: bool = False) -> None:
    """Raise `FormulaError` for a random-effect term or an `Error()` stratum, with the call that fits such a model."""
    strata = [node for node in terms.variables if _is_error_stratum(node)]
    if not (terms.random or strata):
        return
    first = (*terms.random, *strata)[0]
    if is_glm:
        group = terms.random[0].operands[-1] if terms.random else first
        name = deparse_expression(list_leaves(group)[0]) if terms.random and list_leaves(group) else "g"
        message = (
            "generalised mixed models are not supported, so glm fits no random effects. For errors that allow for "
            f'the groups, remove the term and pass cluster="{name}".'
        )
    elif has_smooths:
        message = "gam fits no random effects, and lmer no smooths. Use lmer, with ns(x, df = 4) in place of s(x)."
    else:
        kind = "random effects need" if terms.random else "an Error() stratum needs"
        message = f'{kind} a mixed model: lmer("{_convert_error_strata(terms).to_text()}", data).'
    raise FormulaError(message, terms.text, first.span)


def check_mixed_terms(terms: Terms) -> None:
    """Raise `FormulaError` unless `terms` has a random-effect term, no absorbed factor and no `Error()` stratum."""
    if any(map(_is_error_stratum, terms.variables)):
        check_no_random_terms(terms, is_glm=False)
    if terms.absorbed:
        message = (
            "lmer absorbs no factors. Write factor(g) for a fixed effect of each level, or (1 | g) for a random one."
        )
        raise FormulaError(message, terms.text, terms.absorbed[0][0].span)
    if not terms.random:
        message = "lmer needs a random-effect term, as in y ~ x + (1 | g). For a model with none, use lm."
        raise FormulaError(message, terms.text, parse_formula(terms.text).right.span)


def _is_error_stratum(node: Node) -> bool:
    return isinstance(node, Call) and node.function == "Error" and len(node.arguments) == 1


def _convert_error_strata(terms: Terms) -> Terms:
    """Return `terms` with each `Error(a/b)` replaced by `(1 | a/b)`, and without absorbed factors."""
    strata = {i: node for i, node in enumerate(terms.variables) if isinstance(node, Call) and _is_error_stratum(node)}
    intercepts = (Chain((Number(1), node.arguments[0]), ("|",)) for node in strata.values())
    fixed = terms.with_terms(term for term in terms.terms if strata.keys().isdisjoint(term))
    return replace(fixed, random=(*terms.random, *intercepts), absorbed=(), intercept=terms.has_constant)
