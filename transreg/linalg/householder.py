"""Add rows to a triangular factor by Householder reflections (LAPACK's dtpqrt).

SciPy's Python wrapper of dtpqrt holds the interpreter lock and copies any slice, so the same routine is called through
SciPy's public Cython table instead, which does neither.
"""

import ctypes
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
lazy from scipy.linalg import cython_lapack

from transreg.columns import Floats

_CHUNK_VALUES = 2**16  # 512 kB per chunk of rows, which fits in a core's L2 cache
# Smaller problems use NumPy's LAPACK, because importing scipy.linalg takes far longer than a small fit.
MAX_NUMPY_COLUMNS, _MAX_NUMPY_VALUES = 32, 2**12
_SIGNATURE = re.compile(r"void \((\w*int\w*|long long|long) \*(, \1 \*){3}(, (\w+_d|double) \*, \1 \*){4}\)")


def create_r_factor(width: int) -> Floats:
    """Return the R factor of no rows: column-major zeros of shape (width, width)."""
    return np.zeros((width, width), order="F")


def update_r_factor(r: Floats, columns: Floats, triangular: bool = False) -> None:
    """Update `r` in place to the R factor of [r; columns']. `columns`, shape (k, n), is overwritten.

    `r` is column-major and `columns` row-major; either may be a slice. If `triangular`, columns' is upper triangular.
    """
    width, row_count = columns.shape
    if not columns.size:
        return
    if r.shape != (width, width) or not (_is_columnar(r.T) and _is_columnar(columns)):
        # LAPACK would write out of bounds.
        raise AssertionError("a QR update needs float64 arrays with contiguous columns")
    block_size = width if width <= 12 else 6 if width < 32 else 8 if width < 128 else 32  # LAPACK's block size nb
    chunk_size = row_count if triangular else max(_CHUNK_VALUES // width, 1024)
    leading_dimensions = max(r.strides[1] // 8, width), max(columns.strides[0] // 8, row_count)
    dtpqrt, integer = _load_dtpqrt()
    integers = (integer * 7)(0, width, row_count if triangular else 0, block_size, *leading_dimensions, 0)
    address, item_size = ctypes.addressof(integers), ctypes.sizeof(integer)  # LAPACK takes every argument by address
    m, n, trapezoid, nb, lda, ldb, info = range(address, address + 7 * item_size, item_size)
    scratch = (ctypes.c_double * (2 * block_size * width))()
    t, a, b = ctypes.addressof(scratch), r.ctypes.data, columns.ctypes.data
    for start in range(0, row_count, chunk_size):
        integers[0] = min(chunk_size, row_count - start)
        dtpqrt(m, n, trapezoid, nb, a, lda, b + 8 * start, ldb, t, nb, t + 8 * block_size * width, info)
        if integers[6]:
            raise AssertionError(f"LAPACK refused an argument of dtpqrt, with the code {integers[6]}")


def compute_r_factor(matrix: Floats) -> Floats:
    """Return the R factor, shape (k, k), of `matrix`, shape (n, k)."""
    return factorize_columns(np.array(matrix.T, np.float64, order="C"))


def factorize_columns(columns: Floats) -> Floats:
    """Return the column-major R factor, shape (k, k), of `columns`, shape (k, n), which may be overwritten."""
    width = len(columns)
    r = create_r_factor(width)
    if 0 < columns.size <= _MAX_NUMPY_VALUES and width <= MAX_NUMPY_COLUMNS:
        # Zero rows on top take the pivots, as in dtpqrt. A zero column then leaves a zero row, which rank.py relies on.
        reflections = np.linalg.qr(np.concatenate([r, columns], axis=1).T, "raw")[0]
        r[:] = reflections[:, :width].T  # the reflections are zero within those rows
    else:
        update_r_factor(r, columns)
    return r


def merge_r_factors(first: Floats, second: Floats) -> Floats:
    """Return the R factor of the stacked R factors [first; second]."""
    merged = np.array(first, order="F")
    update_r_factor(merged, np.array(second.T, order="C"), triangular=True)
    return merged


def _is_columnar(columns: Floats) -> bool:
    return columns.dtype == np.float64 and (columns.strides[1] == 8 or columns.shape[1] == 1)


@cache
def _load_dtpqrt() -> tuple[Callable[..., None], Any]:
    """Return dtpqrt as a ctypes function, and the ctypes type of its integer arguments."""
    capsule = cython_lapack.__pyx_capi__["dtpqrt"]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, get_name(capsule))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 12)(address), parse_integer_type(get_name(capsule).decode())


def parse_integer_type(signature: str) -> Any:
    """Return the integer type in dtpqrt's C `signature`. Raise on any other layout, which would corrupt memory."""
    if not (match := _SIGNATURE.fullmatch(signature)):
        raise ImportError(f"this SciPy declares LAPACK's dtpqrt with an unsupported signature: {signature}")
    return ctypes.c_int if match[1] == "int" else ctypes.c_int64  # little-endian: valid at either width
