"""The `residuals` verb."""

from typing import Any

from transreg.errors import check_choice
from transreg.models.model import FittedModel, check_model
from transreg.models.row_results import map_fitted_rows
from transreg.public import public


@public
def residuals(model: FittedModel, type: str | None = None) -> Any:
    """Return a residual for each fitted row. The default `type` is "response" after `lm` and "deviance" after `glm`.

    "response" is y - mu. "pearson" divides that by its standard deviation at a dispersion of 1, and "working" puts it
    on the link's scale. The squares of "deviance" residuals sum to the deviance. "quantile" residuals (Dunn and Smyth
    1996) are standard normal under the model, even for a binary response, and their random part is seeded.

    >>> from transreg import glm, lm
    >>> residuals(lm("y ~ 1", {"y": [1, 2, 6]})).round(6).tolist()
    [-2.0, -1.0, 3.0]
    >>> residuals(glm("y ~ 1", {"y": [2, 2, 8]}, "poisson"), type="pearson").round(6).tolist()
    [-1.0, -1.0, 2.0]
    """
    check_model(model)
    check_choice("type", type, (None, "deviance", "pearson", "response", "working", "quantile"))
    return map_fitted_rows(model.get_fitting_data(), model.build_residual_evaluator(type))
