"""`tidy` and `glance` for a mapping of models."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from transreg.linalg.distributions import compute_t_critical_value, compute_t_p_value
from transreg.models.grouped import GroupedModels, check_group_argument, find_redefined_coefficients


def tidy_groups(tidy: Callable[..., pd.DataFrame], models: GroupedModels, **options: Any) -> pd.DataFrame:
    """Return `tidy(model, **options)` for each group, after the groups' columns."""
    check_group_argument("cluster", options["cluster"])
    has_own_errors = options["vcov"] is not None or options["cluster"] is not None
    stacked_codes, other_codes = models.split_codes(not (has_own_errors or options["exponentiate"]))
    frames = []
    if models.estimates is not None and len(stacked_codes):
        estimate, std_error = models.estimates.coefficients[stacked_codes], models.estimates.std_errors[stacked_codes]
        df, statistic = models.estimates.measures["df_residual"][stacked_codes, None], estimate / std_error
        columns = {"estimate": estimate, "std_error": std_error, "statistic": statistic}
        columns["p_value"] = compute_t_p_value(statistic, df)
        if options["conf_int"]:
            margin = compute_t_critical_value(options["level"], df) * std_error
            columns |= {"conf_low": estimate - margin, "conf_high": estimate + margin}
        terms = np.tile(np.array(models.rows.design.names, object), len(stacked_codes))
        flattened = {name: values.ravel() for name, values in columns.items()}
        frames.append(pd.DataFrame({"term": terms, **flattened}, stacked_codes.repeat(estimate.shape[1])))
    needs_rows = has_own_errors or options["conf_int"]
    for code, model in zip(other_codes, models.iter_models(other_codes, needs_rows), strict=True):
        frame = tidy(model, **options)
        if (is_redefined := find_redefined_coefficients(model)).any():
            frame.loc[is_redefined, frame.columns[1:]] = np.nan
        frames.append(frame.set_axis(np.full(len(frame), code)))
    return models.label_rows(frames)


def glance_groups(glance: Callable[..., pd.DataFrame], models: GroupedModels, **options: Any) -> pd.DataFrame:
    """Return `glance(model, **options)` for each group, after the groups' columns."""
    check_group_argument("cluster", options["cluster"])
    has_own_errors = options["vcov"] is not None or options["cluster"] is not None
    stacked_codes, other_codes = models.split_codes(not has_own_errors)
    pairs = zip(other_codes, models.iter_models(other_codes, has_own_errors), strict=True)
    frames = [glance(model, **options).set_axis([code]) for code, model in pairs]
    if models.estimates is not None:
        measures = {name: values[stacked_codes] for name, values in models.estimates.measures.items()}
        frames.append(pd.DataFrame(measures, stacked_codes))
    return models.label_rows(frames)
