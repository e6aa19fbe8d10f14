"""Whether each factor in a term is coded by contrasts or by an indicator for every level.

Contrasts suffice when the rest of the term is already spanned, since the column that they omit is then redundant. R
assumes the rest is spanned when any earlier term contains it. That is true if the earlier term's other variables are
factors, whose columns sum to one, but not if any is numeric: x:z does not span x. So in `x:z + x:g` R loses a column,
whereas here g gets all its levels. In every other case the coding is R's.
"""

from collections.abc import Sequence, Set


def find_fully_coded_factors(
    terms: Sequence[tuple[int, ...]], factors: Set[int], intercept: bool, version: int = 2
) -> set[tuple[int, int]]:
    """Return the (term index, variable index) pairs that get an indicator for every level.

    With no intercept, `version` 1 of the saved format fully coded the first factor that would otherwise get contrasts.
    """
    full: set[tuple[int, int]] = set()
    earlier: set[frozenset[int]] = set()
    needs_constant = not intercept
    for position, term in enumerate(terms):
        variables = frozenset(term)
        for factor in (variable for variable in term if variable in factors):
            margin = variables - {factor}
            extra_sets = (
                [frozenset[int]()] if not margin or margin in earlier else [t - margin for t in earlier if margin <= t]
            )
            # With no intercept, R gives the first factor all its levels.
            if needs_constant and (extra_sets or version > 1):
                needs_constant = False
                full.add((position, factor))
            elif not any(extra <= factors for extra in extra_sets):
                full.add((position, factor))
        earlier.add(variables)
    return full
