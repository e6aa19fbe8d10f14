"""The result of a check that is specific to one kind of model."""

import math
from typing import Literal, NamedTuple


class ModelCheck(NamedTuple):
    """One row that a kind of model adds to `diagnose`.

    `finding` is a lower-case clause. If `status` is "possible" or "problem", `advice` is the step for the analyst,
    which may quote code, and `implication` is the sentence for a client. `curved_predictors` are the data columns whose
    shape this check tests: they get no other test of curvature, and a "problem" gives them the caution "curvature".
    """

    check: str
    status: Literal["ok", "negligible", "possible", "problem"]
    finding: str
    advice: str = ""
    implication: str = ""
    statistic: float = math.nan
    p_value: float = math.nan
    size: float = math.nan
    curved_predictors: tuple[str, ...] = ()
