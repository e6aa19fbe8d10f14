"""The same fits in bare NumPy, with no formula, no check of the input and no rank decision: a floor for each time."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
from harness import Python
from scipy import special
from threadpoolctl import threadpool_limits

BLOCK_ROWS, THREAD_COUNT = 62_500, 2


def add_bare_peer(case, timed, answer=lambda result: result):
    """Return `case` with the function `timed` as a peer that is displayed but not ranked."""
    peers = {**case.peers, "bare NumPy": Python(timed, answer=answer)}
    return dataclasses.replace(case, peers=peers, unranked_peers=(*case.unranked_peers, "bare NumPy"))


def map_blocks(function, row_count):
    if row_count <= BLOCK_ROWS:
        return [function(slice(row_count))]
    with threadpool_limits(1), ThreadPoolExecutor(THREAD_COUNT) as pool:
        return list(pool.map(function, (slice(start, start + BLOCK_ROWS) for start in range(0, row_count, BLOCK_ROWS))))


def build_table(coefficients, variances, df):
    errors = np.sqrt(variances)
    p_values = 2 * special.stdtr(df, -np.abs(coefficients / errors))
    return pd.DataFrame({"estimate": coefficients, "std_error": errors, "p_value": p_values})


def list_columns(data):
    """Return the columns of `data` as arrays, with the response last."""
    return [data[name].to_numpy() for name in (*data.columns.drop("y"), "y")]


def stack_rows(columns, rows):
    """Return an intercept and the `rows` of `columns`, shape (1 + len(columns), rows)."""
    block = np.empty((1 + len(columns), len(columns[0][rows])))
    block[0] = 1
    for destination, column in zip(block[1:], columns, strict=True):
        destination[:] = column[rows]
    return block


def fit_linear(columns, transform=None):
    """Return the table and the residuals of the last of `columns` on the others, after an elementwise `transform`."""

    def build_block(rows):
        block = stack_rows(columns, rows)
        if transform is not None:
            transform(block[1:], out=block[1:])
        return block

    row_count = len(columns[0])
    products = sum(map_blocks(lambda rows: (block := build_block(rows)) @ block.T, row_count))
    inverse = np.linalg.inv(products[:-1, :-1])
    coefficients, df = inverse @ products[:-1, -1], row_count - len(inverse)
    residuals = np.concatenate(map_blocks(lambda rows: np.append(-coefficients, 1) @ build_block(rows), row_count))
    return build_table(coefficients, inverse.diagonal() * (residuals @ residuals) / df, df), pd.Series(residuals)


def fit_main_formula(data):
    """Fit columns with the span of the main formula: raw powers, and a natural spline by truncated powers."""
    y, x, z, w = (data[name].to_numpy() for name in "yxzw")
    knots = np.quantile(z, np.linspace(0, 1, 7))[:, None]
    cubes = (np.maximum(z - knots[:-1], 0) ** 3) / (knots[-1] - knots[:-1])
    dummies, x = data["g"].array.codes == np.arange(1, 8)[:, None], x - x.mean()
    return fit_linear([x, x * x, x * x * x, z, *(cubes[:-1] - cubes[-1]), w * w, *dummies, np.log(y)])


def fit_generalised(data, family):
    """Return the sum of the standard errors of a canonical glm, by Newton's method from a fit to 32,768 rows."""
    *columns, y = list_columns(data)

    def sum_block(rows, coefficients):
        block = stack_rows(columns, rows)
        mean = np.exp(coefficients @ block) if family == "poisson" else special.expit(coefficients @ block)
        score = block @ (y[rows] - mean)
        block *= np.sqrt(mean if family == "poisson" else mean * (1 - mean))
        return np.vstack([block @ block.T, score])

    def maximise(coefficients, row_count):
        while True:
            sums = sum(map_blocks(lambda rows, at=coefficients: sum_block(rows, at), row_count))
            inverse = np.linalg.inv(sums[:-1])
            coefficients = coefficients + inverse @ sums[-1]
            if sums[-1] @ inverse @ sums[-1] < 1e-12 * row_count:
                return coefficients, inverse.diagonal()

    start = np.zeros(len(columns) + 1)
    start = maximise(start, 2**15)[0] if len(y) > BLOCK_ROWS else start
    return build_table(*maximise(start, len(y)), np.inf)["std_error"].sum()
