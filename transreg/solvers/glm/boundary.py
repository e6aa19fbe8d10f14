"""Detection of a maximum on the boundary of the family's range, which some links reach at finite coefficients.

The variance is zero there, so a row on the boundary has infinite working weight. The information matrix then treats its
mean as known, and the standard errors collapse.
"""

import math
import operator

import numpy as np

from transreg.columns import Floats
from transreg.errors import DataError, format_count
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.solvers.glm.families import Binomial
from transreg.solvers.glm.scoring import GlmLikelihood

_BOUNDARY_RTOL = 1e-7  # relative to the mean distance of the response from the boundary


@np.errstate(all="ignore")
def check_interior_maximum(rows: FittingData, likelihood: GlmLikelihood, parameters: Floats) -> None:
    """Raise `DataError` if a fitted mean is on the boundary. Only the identity and log links need any pass."""
    family, link = likelihood.family, likelihood.link
    if link.name not in ("identity", "log"):
        return
    bounds = np.array([bound for bound in family.mean_range if math.isfinite(bound) and bound not in link.limits])
    if family.is_invalid_response(bounds).all():
        return
    compute_eta = likelihood.build_eta_evaluator(parameters)

    def sum_distances(frame: ModelFrame) -> Floats:
        assert frame.response is not None
        return np.array([np.abs(frame.response - bounds[:, None]).sum(), frame.size])

    def count_rows(frame: ModelFrame) -> int:
        is_near = np.abs(link.inverse(compute_eta(frame)[0]) - bounds[:, None]) <= tolerance
        is_on_boundary = (is_near & (frame.response == bounds[:, None])).any(axis=0)
        return int(np.count_nonzero(is_on_boundary if frame.weights is None else is_on_boundary[frame.weights > 0]))

    tolerance = _BOUNDARY_RTOL * np.divide(*rows.reduce(sum_distances, operator.add))
    if row_count := rows.reduce(count_rows, operator.add):
        other_link, quantity = ("logit", "probability") if isinstance(family, Binomial) else ("log", "mean")
        effect = 'avg_comparisons(m) for differences, or with effect="ratio" for ratios'
        raise DataError(
            f"under the {link.name} link the maximum of the likelihood is on the boundary: the fitted {quantity} is "
            f"{' or '.join(f'{bound:g}' for bound in bounds)} in {format_count(row_count, 'row')}, where standard "
            f'errors and tests are not valid. Fit link="{other_link}", and use {effect}.'
        )
