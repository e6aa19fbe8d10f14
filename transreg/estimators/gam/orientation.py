"""The first column of a smooth in mgcv's model matrix, which fixes the sign of one term of its test statistic.

The statistic of Wood (2013a) has a product of two principal components, and the paper leaves their signs open. mgcv's
output is reproduced by giving both a positive inner product with that column.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from transreg.columns import Floats
from transreg.transforms.smooth_bases import Margin


def compute_leading_column(
    margins: Sequence[Margin], combination: Floats, squares: Floats | None, sums: Floats | None
) -> Floats:
    """Return that column as a combination of the smooth's own columns, which are `combination` @ the tensor product."""
    size = len(combination)
    return np.linalg.solve(combination[:, :size].T, _compute_conventional_column(margins, squares, sums)[:size])


def _compute_conventional_column(margins: Sequence[Margin], squares: Floats | None, sums: Floats | None) -> Floats:
    """Return that column as a combination of the columns of the tensor product of `margins`.

    Any sums of `squares` normalise the conventional columns. If the `sums` of the product's columns are given, the
    smooth is centred by the Householder reflection that maps the conventional sums onto the first axis (Wood 2017,
    section 1.8.1).
    """
    columns = reduce(np.kron, (margin.to_conventional for margin in margins))
    if squares is not None:
        columns = columns / np.sqrt(squares)[:, None]
    if sums is None:
        return np.asarray(columns[0])
    normal = columns @ sums
    normal[0] += np.copysign(np.linalg.norm(normal), normal[0])
    return np.asarray(columns[1] - 2 * normal[1] / (normal @ normal) * (normal @ columns))
