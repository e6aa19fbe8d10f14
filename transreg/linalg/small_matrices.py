"""Linear algebra on m small matrices at once. A stack has shape (rows, columns, m), so each entry is one vector."""

import numpy as np

from transreg.columns import Floats


def multiply_stacks(first: Floats, second: Floats) -> Floats:
    """Return the product of each matrix in `first` with the corresponding matrix in `second`."""
    return np.einsum("abm,bcm->acm", first, second)  # type: ignore[no-any-return]


def transpose_stack(stack: Floats) -> Floats:
    return stack.swapaxes(0, 1)


def transform_stack(left: Floats, stack: Floats) -> Floats:
    """Return the single matrix `left` times each matrix in `stack`."""
    return (left @ stack.reshape(len(stack), -1)).reshape(len(left), *stack.shape[1:])  # type: ignore[no-any-return]


def sum_stack_grams(stack: Floats) -> Floats:
    """Return the sum of A'A over the matrices A in `stack`."""
    return np.asarray(sum(row @ row.T for row in stack))


def factorize_stack(stack: Floats, tolerance: Floats | float = 0.0) -> tuple[Floats, Floats]:
    """Return the lower Cholesky factor L of each positive semidefinite matrix in `stack`, and the inverse of L.

    A pivot that is at most `tolerance`, which broadcasts to shape (k, m), gives a zero column of L and a zero row of
    the inverse. The latter is then a generalised inverse.
    """
    lower, inverse = np.zeros((2, *stack.shape))
    for index, limit in enumerate(np.broadcast_to(tolerance, stack.shape[1:])):
        column, earlier = stack[index:, index], lower[index, :index]
        if index:
            column = column - np.einsum("abm,bm->am", lower[index:, :index], earlier)
        pivot: Floats = np.where(column[0] > limit, column[0], np.inf)
        inverse[index, index] = reciprocal = 1 / np.sqrt(pivot)
        lower[index:, index] = column * reciprocal
        if index:
            inverse[index, :index] = np.einsum("bm,bam->am", earlier, inverse[:index, :index]) * -reciprocal
    return lower, inverse
