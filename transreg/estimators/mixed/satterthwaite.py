"""Satterthwaite's degrees of freedom in a mixed model, as in Kuznetsova, Brockhoff and Christensen (2017)."""

from dataclasses import dataclass

import numpy as np

from transreg.columns import Floats
from transreg.models.covariance import DfApproximation

_EQUAL_DF_TOLERANCE = 1e-8


@dataclass(frozen=True, eq=False)
class MixedModelDf(DfApproximation):
    """df = 2 / Var(log v) for an estimated variance v, by the delta method in the variance parameters.

    Given the relative covariances, Var(log sigma^2) is 2 / `dispersion_df`. Each of `sensitivities`, of shape
    (parameters, rank, rank), is the change in the whitened covariance for one independent error in those covariances.
    """

    sensitivities: Floats
    dispersion_df: float

    def compute_column_df(self, jacobian: Floats) -> Floats:
        log_variance = np.full(jacobian.shape[1], 2 / self.dispersion_df)
        for sensitivity in self.sensitivities:
            log_variance += np.einsum("ij,ij->j", sensitivity @ jacobian, jacobian) ** 2
        return 2 / log_variance

    def compute_joint_df(self, jacobian: Floats) -> float:
        """Match the mean of F to that of the squared t statistics of the principal axes (Fai and Cornelius 1996)."""
        df = self.compute_column_df(np.linalg.svd(jacobian, full_matrices=False)[0])
        if np.ptp(df) < _EQUAL_DF_TOLERANCE:
            return float(df.mean())
        if (df <= 2).any():  # the mean does not exist
            return 2.0
        mean = float((df / (df - 2)).sum())
        return 2 * mean / (mean - len(df))
