"""Arrow tables, record batches and streams, which are read into memory."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import pyarrow as pa

from transreg.errors import DataError
from transreg.sources.memory import MemorySource, from_table

_UNNAMED_INDEX_PREFIXES = ("__index_level_", "__null_dask_index__")


@dataclass(frozen=True)
class _ArrowColumnAccessor:
    """Returns each column of an Arrow table as a one-column table, which preserves the field's metadata."""

    table: Any

    def __getitem__(self, name: str) -> Any:
        return self.table.select([name])


def from_arrow_stream(data: Any) -> MemorySource:
    """Return the source for an object that implements `__arrow_c_stream__`."""
    try:
        table = pa.table(data)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise DataError(f"the data must be a table of columns, and this {type(data).__name__} is not.") from error
    if not table.num_rows and (isinstance(data, pa.RecordBatchReader) or not hasattr(data, "__len__")):
        raise DataError(
            "the stream has no rows, perhaps because it was already read. To use it twice, keep pa.table(stream)."
        )
    source = from_table(_ArrowColumnAccessor(table), get_data_columns(table.schema), pd.RangeIndex(table.num_rows))
    return replace(source, index_levels=get_index_columns(table.schema))


def get_data_columns(schema: Any) -> list[str]:
    """Return the column names of `schema`, except those under which pandas and Dask store an unnamed index."""
    return [name for name in schema.names if not name.startswith(_UNNAMED_INDEX_PREFIXES)]


def get_index_columns(schema: Any) -> tuple[str, ...]:
    """Return the data columns of `schema` that its pandas metadata lists as index levels."""
    index_columns = (schema.pandas_metadata or {}).get("index_columns", ())
    return tuple(name for name in get_data_columns(schema) if name in index_columns)
