"""The request that every file reader takes, and the batches that it yields."""

from collections.abc import Mapping
from typing import NamedTuple

from transreg.columns import Codes, Value
from transreg.sources.files.cells import CellFormats


class ReadRequest(NamedTuple):
    """The columns to read, and what is already known about them."""

    names: tuple[str, ...] = ()
    cell_formats: Mapping[str, str] = {}  # columns whose cell format is fixed
    numeric_columns: frozenset[str] = frozenset()  # columns that a model learned as numbers
    literal_na_columns: frozenset[str] = frozenset()  # columns that have a level spelled NA
    is_fitting: bool = True  # False for `newdata`, where every row is returned
    is_display_only: bool = False  # the columns are only copied into a result, so their cells are not validated


class FileBatch(NamedTuple):
    """Consecutive rows of one file. A column's kind may differ between batches until the scan resolves it."""

    columns: Mapping[str, Value]
    file_name: str
    line_numbers: range | Codes  # the row numbers that an editor or a spreadsheet displays
    cell_formats: Mapping[str, CellFormats] = {}

    @property
    def size(self) -> int:
        """The number of rows, named as in `Block` so that progress can be tracked for either."""
        return len(self.line_numbers)
