"""Identification of a column's library and of unsupported value types, shared by the pandas and Arrow converters."""

from typing import Any

from transreg.errors import DataError


def get_library_name(item: object) -> str:
    """Return the top-level package that defines the class of `item`, without importing that package."""
    return type(item).__module__.partition(".")[0]


def is_polars_int128(column: Any) -> bool:
    """Return whether `column` is a polars Series of 128-bit integers, a type that Arrow and pandas lack."""
    return get_library_name(column) == "polars" and str(getattr(column, "dtype", "")) in ("Int128", "UInt128")


def build_unsupported_type_error(name: str, sample_value: object) -> DataError:
    """Return the error for the column `name`, whose values have the unsupported type of `sample_value`."""
    return DataError(
        f"the column {name} holds values such as {sample_value!r:.60}. "
        "A column must hold numbers, text, categories, TRUE or FALSE values, dates or durations."
    )
