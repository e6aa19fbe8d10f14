"""Assembly of result frames from a user's key columns and a verb's own columns."""

from collections.abc import Mapping

import pandas as pd


def build_result_frame(
    keys: pd.DataFrame, results: Mapping[str, object], leading: pd.DataFrame | None = None
) -> pd.DataFrame:
    """Return the columns of `leading`, `keys` and `results`, in that order, with their rows aligned by position.

    `keys` are named after the user's variables. One with the name of another column, or "p_value", which is printed
    specially, gets trailing underscores until it is unique, so that `frame["estimate"]` is always the estimate.
    """
    leading = pd.DataFrame(index=pd.RangeIndex(len(keys))) if leading is None else leading
    reserved = {*leading.columns, *results, "p_value"}
    used_names, renames = {*reserved, *keys.columns}, {}
    for name in keys.columns:
        if name in reserved:
            unique_name = name
            while unique_name in used_names:
                unique_name += "_"
            used_names.add(unique_name)
            renames[name] = unique_name
    frames = leading, keys.rename(columns=renames), pd.DataFrame(results)
    return pd.concat([frame.reset_index(drop=True) for frame in frames], axis=1)
