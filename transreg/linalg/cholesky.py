"""The R factor of a chunk of rows: by Cholesky where that keeps enough digits, and by Householder QR elsewhere.

The cross-products G = A'A cost a fraction of a QR factorisation, but square the condition number. With the columns
scaled to unit norm, the computed factor satisfies (1 - d) G <= R'R <= (1 + d) G, where d is about eps * norm(G^-1)
(Higham 2002, chapter 10). Those inequalities add over chunks, so the merged factor is as accurate as the worst chunk's,
and no pass is repeated. The response is one of the columns, so the same test covers small residuals.

In sorted data, columns that are independent overall are dependent within a chunk. The rounding errors of G also add
over chunks, so such a chunk may use a semidefinite factor of G if the caller checks `is_well_conditioned` on the merged
factor. Columns that are dependent in the data fail both tests, so the rank is always decided on Householder factors.
"""

from collections.abc import Callable

import numpy as np

from transreg.columns import Floats
from transreg.linalg.householder import compute_r_factor, factorize_columns
from transreg.linalg.rank import invert_triangular

MAX_VARIANCE_INFLATION = 1e4  # of any column on all the others; about 12 digits survive
_MIN_ROWS, _MIN_ROWS_PER_COLUMN = 2048, 4  # a smaller chunk gains no time
_MIN_SQUARED_NORM, _MAX_SQUARED_NORM = 1e-200, 1e200  # beyond these, products may underflow or overflow
# BLAS multiplies small matrices without packing them, so a stack of those is up to four times faster than one dsyrk.
_MAX_STACKED_COLUMNS, _STACKED_ROWS = 32, 512


def factorize_chunk(columns: Floats, allows_semidefinite: Callable[[], bool] = bool) -> Floats:
    """Return the column-major R factor, shape (k, k), of the k `columns`, shape (k, n), which may be overwritten.

    `allows_semidefinite` is called only if the chunk is ill-conditioned. By default it returns False.
    """
    width, row_count = columns.shape
    if width and row_count >= max(_MIN_ROWS, _MIN_ROWS_PER_COLUMN * width):
        products = compute_cross_products(columns)
        if (r := factorize_cross_products(products)) is not None:
            return r
        squared_norms = products.diagonal()
        is_in_range = (squared_norms > _MIN_SQUARED_NORM) & (squared_norms < _MAX_SQUARED_NORM)
        if (is_in_range | (squared_norms == 0)).all() and allows_semidefinite():
            return factorize_semidefinite(products)
    return factorize_columns(columns)


def factorize_semidefinite(products: Floats) -> Floats:
    """Return a column-major upper triangular R with R'R = `products`, to a rounding error relative to the diagonal."""
    norms = np.sqrt(products.diagonal())
    divisors = np.where(norms > 0, norms, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(products / divisors / divisors[:, None])
    return compute_r_factor(np.sqrt(eigenvalues.clip(min=0))[:, None] * eigenvectors.T * norms)


def compute_cross_products(columns: Floats) -> Floats:
    """Return `columns` @ `columns`', shape (k, k)."""
    width, row_count = columns.shape
    stacked_count = row_count // _STACKED_ROWS * _STACKED_ROWS if 1 < width <= _MAX_STACKED_COLUMNS else 0
    products = columns[:, stacked_count:] @ columns[:, stacked_count:].T
    if stacked_count:
        stack = columns[:, :stacked_count].reshape(width, -1, _STACKED_ROWS).transpose(1, 0, 2)
        products[1:] += (stack[:, 1:] @ stack.mT).sum(axis=0)  # NumPy would pass the square product to dsyrk
        products[0, 0] += np.vecdot(stack[:, 0], stack[:, 0]).sum()
        products[0, 1:] = products[1:, 0]
    return products  # type: ignore[no-any-return]


def factorize_cross_products(products: Floats) -> Floats | None:
    """Return the column-major upper Cholesky factor of `products`, or None if it would keep too few digits."""
    try:
        r = np.linalg.cholesky(products).T
    except np.linalg.LinAlgError:
        return None
    return np.asfortranarray(r) if is_well_conditioned(r) else None


@np.errstate(all="ignore")
def is_well_conditioned(r: Floats) -> bool:
    """Return whether the cross-products of the columns with the R factor `r` keep about 12 digits."""
    squared_norms = np.einsum("ij,ij->j", r, r)
    if not (_MIN_SQUARED_NORM < squared_norms.min() <= squared_norms.max() < _MAX_SQUARED_NORM and r.diagonal().all()):
        return False
    inverse = invert_triangular(r)
    variance_inflation = squared_norms * np.einsum("ij,ij->i", inverse, inverse)
    return bool(variance_inflation.max() <= MAX_VARIANCE_INFLATION)
