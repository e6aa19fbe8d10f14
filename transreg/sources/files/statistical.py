"""Stata, SPSS and SAS files, which pyreadstat reads into memory."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from transreg.errors import DataError, import_optional
from transreg.sources import source
from transreg.sources.arrow import is_text
from transreg.sources.files.options import DataFile
from transreg.sources.files.paths import InputFile, check_files_unchanged
from transreg.sources.files.typed_reader import TypedReader
from transreg.sources.labels import format_label

READ_FUNCTIONS = {"dta": "read_dta", "sav": "read_sav", "sas7bdat": "read_sas7bdat", "xpt": "read_xport"}


def open_statistical(file: InputFile, file_format: str, options: DataFile) -> TypedReader:
    """Return a reader for `file`, whose `file_format` is a key of `READ_FUNCTIONS`."""
    pyreadstat = import_optional("pyreadstat", "readstat", "reading a Stata, SPSS or SAS file")
    encoding = None if options.encoding == DataFile.encoding else options.encoding  # None uses the file's own
    try:
        frame, metadata = getattr(pyreadstat, READ_FUNCTIONS[file_format])(file.path, encoding=encoding)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError, OverflowError, OSError) as error:
        check_files_unchanged([file])
        raise DataError(f"{file.name} cannot be read as a .{file_format} file: {error}.") from error
    columns = {}
    for name in frame:
        array = pa.table({name: frame[name]})[name].combine_chunks()
        if is_text(array.type):  # these formats store a missing string as an empty one
            array = pc.if_else(pc.equal(array, ""), pa.scalar(None, array.type), array)
        if metadata.readstat_variable_types[name] == "float" and pa.types.is_floating(array.type):
            array = array.cast(pa.float32())  # its stored type, so that 0.1 still equals the constant 0.1
        columns[name] = _apply_value_labels(array, metadata.variable_value_labels.get(name, {}))
    table = pa.table(columns)
    return TypedReader(file, len(table), table.schema, lambda names: table.select(names).to_batches(source.BLOCK_ROWS))


def _apply_value_labels(array: Any, value_labels: Mapping[Any, str]) -> Any:
    """Return `array` as a dictionary array with levels in code order, if every value has a label.

    Otherwise it is unchanged: labels on only some values, such as a top code, annotate a numeric variable.
    """
    if not value_labels:
        return array
    codes = pc.unique(array).drop_null().sort()
    if not all(code in value_labels for code in codes.to_pylist()):
        return array
    label_counts = Counter(value_labels.values())
    levels = [
        value_labels[code] if label_counts[value_labels[code]] == 1 else f"{value_labels[code]} ({format_label(code)})"
        for code in codes.to_pylist()
    ]
    return pa.DictionaryArray.from_arrays(pc.index_in(array, codes), pa.array(levels, pa.string()))
