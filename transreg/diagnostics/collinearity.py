"""Variance inflation factors."""

import numpy as np
import pandas as pd

from transreg.errors import TransregError, format_list, warn
from transreg.models.model import FittedModel, check_model
from transreg.public import public
from transreg.sources.results import as_index
from transreg.submodels.auxiliary import compute_variance_inflation


@public
def vif(model: FittedModel) -> pd.DataFrame:
    """Return the factor by which each term's variance is inflated by its correlation with the other terms.

    `gvif` is the generalised factor of Fox and Monette (1992), which is the usual one for a term of one column.
    `gvif ** (1 / (2 * df))` compares terms of different widths.

    >>> from transreg import datasets, lm
    >>> vif(lm("mpg ~ wt + hp + factor(cyl)", datasets.load("mtcars"))).round(3)
                  gvif  df
    wt           2.581   1
    hp           3.496   1
    factor(cyl)  5.106   2
    """
    check_model(model)
    design = model.design
    if np.isinf(model.estimates).any():
        raise TransregError("under separation some variances are infinite, so vif is undefined.")
    if not model.is_estimable.all():
        aliased = [
            name for name, is_estimable in zip(design.names, model.is_estimable, strict=True) if not is_estimable
        ]
        raise TransregError(
            f"the variance inflation is infinite, because {format_list(aliased)} is aliased: a combination of other "
            "columns. Remove it from the formula."
        )
    if not design.terms.has_constant:
        warn("with no intercept the columns are not centred, so a large mean counts as variance inflation.")
    term_blocks = design.non_intercept_blocks
    columns = {
        "gvif": compute_variance_inflation(model),
        "df": np.array([len(block.names) for block in term_blocks], int),
    }
    return pd.DataFrame(columns, as_index(tuple(block.label for block in term_blocks)), copy=False)
