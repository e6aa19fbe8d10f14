"""The options for reading a file, which users set through `data_file`."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from transreg.errors import DataError, check_choice

type PathLike = str | os.PathLike[str]

WHITESPACE = "whitespace"  # the separator of aligned columns
FILE_FORMATS = {  # the extensions of each value of `format`
    "csv": ("", ".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".psv"),
    "parquet": (".parquet", ".parq", ".pq"),
    "feather": (".feather", ".arrow", ".ipc"),
    "xlsx": (".xlsx", ".xlsm"),
    "xls": (".xls",),
    "ods": (".ods",),
    "dta": (".dta",),
    "sav": (".sav", ".zsav"),
    "sas7bdat": (".sas7bdat",),
    "xpt": (".xpt",),
}
_SEPARATOR = re.compile(rf"[\x01-\t\v\f\x0e-!#-\x7f]|{WHITESPACE}")  # ASCII, except NUL, line breaks and the quote
_MAX_ROW_COUNT = 2**30  # for `skip` and `footer`; far beyond any use, and within every C integer type


@dataclass(frozen=True)
class DataFile:
    """A path, a glob or a list of them, with options for reading it. Pass the result as `data` or `newdata`.

    Options are needed only where a file can be read in more than one way. `sep` separates fields. `decimal` and
    `thousands` are the marks in numbers, and `symbols`, such as "$" or "kg", are stripped from them. `dates` is a
    format such as "%d/%m/%Y". `na` lists the strings or numbers that mean missing, instead of "NA". `text` lists
    columns to read as text, and `names` replaces the header's names, or supplies them with `header=False`. `skip` rows
    above the header and `footer` rows at the end are excluded. `sheet` is a name, or a position from 1. `format` is the
    usual extension of the file's format, such as "csv", "parquet" or "dta", for a file that has another extension.

    >>> import pathlib, tempfile
    >>> from transreg import coef, data_file, lm
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "prices.csv")
    ...     _ = path.write_text("size;price\\n1;2,500\\n2;4,500\\n4;7,500\\n")
    ...     coef(lm("price ~ size", data_file(path, decimal=","))).round(3).tolist()
    [1.0, 1.643]
    """

    path: PathLike | Sequence[PathLike]
    _: KW_ONLY
    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8"
    skip: int | None = None
    footer: int | None = None
    sheet: str | int | None = None
    na: str | float | Sequence[str | float] | None = None
    dates: str | None = None
    symbols: Sequence[str] = ()
    text: Sequence[str] = ()
    names: Sequence[str] = ()
    header: bool = True
    format: str | None = None
    label: str | None = None  # the file's name in messages, if its path is a temporary one

    def __post_init__(self) -> None:
        for name in ("symbols", "text", "names"):
            items = _as_tuple(getattr(self, name))
            self._check_option(name, all(isinstance(item, str) for item in items), "text")
            object.__setattr__(self, name, items if getattr(self, name) is not None else ())
        if self.na is not None:
            markers = _as_tuple(self.na)
            self._check_option("na", all(isinstance(marker, str | Real) for marker in markers), "text or numbers")
            markers = tuple(marker if isinstance(marker, str) else str(marker).removesuffix(".0") for marker in markers)
            object.__setattr__(self, "na", markers)
        if self.sep in ("\\t", "tab"):
            object.__setattr__(self, "sep", "\t")
        is_separator = isinstance(self.sep, str) and bool(_SEPARATOR.fullmatch(self.sep))
        self._check_option("sep", is_separator, f'one character, such as ";" or "\\t", or "{WHITESPACE}"')
        self._check_option("path", is_path_argument(self.path), "a path, a glob or a list of them")
        self._check_option("sheet", isinstance(self.sheet, str | int), "a name, or a position from 1")
        self._check_option("dates", isinstance(self.dates, str) and "%" in self.dates, 'a format such as "%d/%m/%Y"')
        for name, count in (("skip", self.skip), ("footer", self.footer)):
            self._check_option(name, type(count) is int and 0 <= count < _MAX_ROW_COUNT, "a number of rows")
        check_choice("decimal", self.decimal, (None, ".", ","))
        check_choice("thousands", self.thousands, (None, ",", ".", " ", "'"))
        check_choice("format", self.format, (None, *FILE_FORMATS))
        check_choice("header", self.header, (True, False))
        if self.thousands and not self.decimal:
            object.__setattr__(self, "decimal", "," if self.thousands == "." else ".")
        self._check_option("thousands", self.thousands != self.decimal, "different from decimal")
        try:
            "".encode(self.encoding)
        except LookupError, TypeError, ValueError:
            raise DataError(f'{self.encoding!r:.60} is not an encoding, such as "cp1252" or "utf-16".') from None

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(map(os.fsdecode, _as_tuple(self.path)))

    @property
    def missing_markers(self) -> tuple[str, ...]:
        return ("NA",) if self.na is None else _as_tuple(self.na)

    def _check_option(self, name: str, is_valid: bool, expected: str) -> None:
        """Raise a DataError unless `is_valid`. None is valid for every option except `path`."""
        if not is_valid and ((value := getattr(self, name)) is not None or name == "path"):
            raise DataError(f"{name} must be {expected}, not {value!r:.60}.")


def is_path_argument(data: object) -> bool:
    """Return whether `data` is a path, or a non-empty list of paths."""
    items = _as_tuple(data)
    return bool(items) and all(isinstance(item, str | os.PathLike) for item in items)


def format_file_argument(data: object) -> str | None:
    """Return the base names of the files in `data` as R would print them in a call, or None if it is not files."""
    data = DataFile(data) if is_path_argument(data) else data  # type: ignore[arg-type]
    if not isinstance(data, DataFile):
        return None
    quoted = [f'"{os.path.basename(os.path.normpath(path))}"' for path in ([data.label] if data.label else data.paths)]
    return quoted[0] if len(quoted) == 1 else f"c({', '.join(quoted if len(quoted) < 4 else [*quoted[:2], '...'])})"


def format_option(**values: object) -> str:
    """Return the reader options `values` as written in Python and on the command line, omitting any that are None."""
    arguments, flags = [], []
    for name, value in values.items():
        if value is not None:
            literal = json.dumps(value, ensure_ascii=False) if isinstance(value, str | list) else value
            arguments.append(f"{name}={literal}")
            flags.append(f"--no-{name}" if value is False else f"--{name}")
    return f"data_file(path, {', '.join(arguments)}) (on the command line, {' and '.join(flags)})"


def _as_tuple(value: object) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)
