"""Data sources. This is the only package that distinguishes between kinds of storage."""

from collections.abc import Mapping

import pandas as pd

from transreg.errors import DataError
from transreg.public import as_function, public
from transreg.sources.column_types import get_library_name
from transreg.sources.files.options import DataFile, format_file_argument, is_path_argument
from transreg.sources.memory import from_columns, from_frame
from transreg.sources.source import Block, BlockResult, Source
lazy from transreg.sources.arrow_tables import from_arrow_stream

# These import Dask, pyarrow or polars, which a user of pandas alone should not wait for.
lazy from transreg.sources.dask.source import from_dask
lazy from transreg.sources.files.source import from_files
lazy from transreg.sources.polars_frames import from_polars_frame
lazy from transreg.sources.streaming import StreamedSource

__all__ = ["Block", "BlockResult", "DataFile", "Source", "data_file", "format_file_argument", "open_source", "streamed"]

data_file = public(as_function(DataFile, "data_file"))


def open_source(data: object) -> Source:
    """Return the source for a user's `data` or `newdata`, with no columns selected."""
    if isinstance(data, pd.DataFrame):
        return from_frame(data)
    if isinstance(data, Source):
        return data
    if isinstance(data, Mapping):
        return from_columns(data)
    if isinstance(data, pd.Series):
        raise DataError("the data is a Series. For one row use data.iloc[[i]], and for one column use .to_frame().")
    if get_library_name(data) == "dask":
        return from_dask(data)
    if isinstance(data, DataFile) or is_path_argument(data):
        return from_files(data if isinstance(data, DataFile) else DataFile(data))  # type: ignore[arg-type]
    if get_library_name(data) == "polars" and hasattr(data, "collect_schema"):
        return from_polars_frame(data)
    if hasattr(data, "__arrow_c_stream__"):
        return from_arrow_stream(data)
    raise DataError(f"the data must be a frame, a dict of columns or the path of a file, not {type(data).__name__}.")


def streamed(data: object) -> Source:
    """Return `data` as `newdata` whose row results are iterators of pandas objects, so a file needs little memory.

    >>> from transreg import lm, predict
    >>> m = lm("y ~ x", {"y": [1, 2, 4], "x": [1, 2, 3]})
    >>> [part.round(2).tolist() for part in predict(m, streamed({"x": [4]}))]
    [[5.33]]
    """
    return StreamedSource(open_source(data))
