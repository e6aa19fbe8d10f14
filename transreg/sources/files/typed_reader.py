"""The reader for formats that declare their column types, all of which are read as Arrow record batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd
import pyarrow as pa

from transreg.columns import Factor, Value
from transreg.errors import DataError
from transreg.sources.arrow import from_arrow, from_text_dictionary, is_alphabetical, is_text
from transreg.sources.arrow_tables import get_data_columns
from transreg.sources.convert import to_value
from transreg.sources.files.batch import FileBatch, ReadRequest
from transreg.sources.files.paths import InputFile


@dataclass(frozen=True)
class TypedReader:
    """Reads one file with an Arrow `schema`, which includes the fields of its `partition_keys`."""

    file: InputFile
    row_count: int
    schema: Any
    read_record_batches: Callable[[list[str]], Iterable[Any]]  # takes the names of stored columns
    partition_keys: Mapping[str, Any] = field(default_factory=dict)  # an Arrow scalar for each key

    @property
    def column_names(self) -> tuple[str, ...]:
        return tuple(get_data_columns(self.schema))

    def get_prototype(self, name: str) -> Value:
        """Return the column `name` with no rows."""
        return self._to_column_value(name, pa.nulls(0, self.schema.field(name).type))

    def has_alphabetical_levels(self, name: str) -> bool:
        """Return whether the factor `name` has no stored level order, so that its levels are sorted as text."""
        column_field = self.schema.field(name)
        return is_alphabetical(column_field) or (name in self._decoded_categories and is_text(column_field.type))

    def iter_batches(self, request: ReadRequest) -> Iterator[FileBatch]:
        start = 1
        for batch in self._iter_record_batches(request.names):
            columns = {name: self._to_column_value(name, self._get_array(name, batch)) for name in request.names}
            yield FileBatch(columns, self.file.name, range(start, start + len(batch)))
            start += len(batch)

    def read_frame(self, names: list[str]) -> pd.DataFrame:
        """Return the columns `names` with their stored types."""
        chunks: dict[str, list[Any]] = {name: [] for name in names}
        for batch in self._iter_record_batches(names):
            for name, arrays in chunks.items():
                arrays.append(self._get_array(name, batch).cast(self.schema.field(name).type))
        columns = {name: pa.chunked_array(arrays, self.schema.field(name).type) for name, arrays in chunks.items()}
        frame: pd.DataFrame = pa.table(columns).to_pandas()
        return frame

    @cached_property
    def _decoded_categories(self) -> Mapping[str, bool]:
        """Whether each is ordered, for the pandas categoricals that are stored as values without a dictionary."""
        names = {column.name for column in self.schema if not pa.types.is_dictionary(column.type)}
        return {
            name: bool((column.get("metadata") or {}).get("ordered"))
            for name, column in get_pandas_columns(self.schema).items()
            if name in names and column["pandas_type"] == "categorical"
        }

    def _iter_record_batches(self, names: Iterable[str]) -> Iterable[Any]:
        return self.read_record_batches([name for name in names if name not in self.partition_keys])

    def _get_array(self, name: str, batch: Any) -> Any:
        return pa.repeat(self.partition_keys[name], len(batch)) if name in self.partition_keys else batch[name]

    def _to_column_value(self, name: str, array: Any) -> Value:
        if self._decoded_categories.get(name):
            raise DataError(
                f"{name} is an ordered category, but {self.file.name} does not hold the order of its levels. Parquet "
                "keeps that order only for text categories that are not partition keys. Store it that way, or store "
                f"it unordered and write ordered({name}, levels = c(...))."
            )
        is_category, column_field = name in self._decoded_categories, self.schema.field(name)
        if is_text(column_field.type):
            text = from_text_dictionary(array if pa.types.is_dictionary(array.type) else array.dictionary_encode())
            return Factor(text.codes, text.labels) if is_category else text
        if is_category:
            return to_value(name, pd.Categorical(array.to_pandas(integer_object_nulls=True)))
        return from_arrow(name, array, copy=False, field=column_field)


def get_pandas_columns(schema: Any) -> dict[str, Any]:
    """Return the metadata that pandas recorded in `schema` for each column, keyed by field name."""
    return {column.get("field_name"): column for column in (schema.pandas_metadata or {}).get("columns", ())}
