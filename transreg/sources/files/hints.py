"""Explains why a column of a file was parsed as text, and names the `data_file` option that would change that."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from transreg.columns import Codes, Text
from transreg.errors import DataError
from transreg.sources.files.cells import (
    BOOLEAN,
    COMMON_MISSING_MARKERS,
    DECIMAL_MARKS,
    list_cell_formats,
    list_date_formats,
    parse_column,
    parse_labels,
)
from transreg.sources.files.options import DataFile, format_option

UNCALCULATED_FORMULA = "#UNCALCULATED!"  # the text that stands for a formula cell with no stored result

_NUMBER_WITH_SYMBOL = re.compile(
    r"[-+]?([A-Z]{0,2}[$€£¥₹]|USD|EUR|GBP|CHF)?\s?-?\d(?:[\d.,'\s]*\d)?\s?([^\d\s.,+-]{1,8}[23]?)?"
)
_SPREADSHEET_ERROR = re.compile(
    r"#N/A|#DIV/0!|#NAME\?|#GETTING_DATA|Err:\d{3}"
    r"|#(VALUE|REF|NUM|NULL|SPILL|CALC|BLOCKED|UNKNOWN|FIELD|CONNECT|BUSY|PYTHON|DATA|ERROR)!"
)
_PLACEHOLDERS = frozenset(("?", "-", "--", "*", "missing"))
_MAX_DOSE_LEVELS = 12  # up to this many distinct values such as "10 mg" are treated as levels, not measurements
_SAMPLED_LABEL_COUNT = 50  # labels inspected to decide whether a column resembles a typed one
_SYMBOL_SAMPLE_SIZE = 1000  # labels searched for the most frequent unit or currency symbol
_MAX_QUOTED_LENGTH = 60  # characters of a cell quoted in a message


class TextCells(NamedTuple):
    """Cells of one column that were parsed as text, with their location."""

    column_name: str
    text: Text
    file_name: str
    line_numbers: range | Codes

    def get_line_number(self, label: str) -> int:
        """Return the line of the first cell that equals `label`."""
        return int(self.line_numbers[np.argmax(self.text.codes == self.text.labels.index(label))])

    def format_location(self, label: str) -> str:
        line_number = self.get_line_number(label)
        return f'{self.column_name} has "{label[:_MAX_QUOTED_LENGTH]}" in row {line_number} of {self.file_name}'


def check_no_error_cells(cells: TextCells, options: DataFile) -> None:
    """Raise a DataError that locates the first uncalculated formula, or error value such as #DIV/0!, in `cells`."""
    if UNCALCULATED_FORMULA in cells.text.labels:
        raise DataError(
            f"{cells.column_name} has a formula that was never calculated in row "
            f"{cells.get_line_number(UNCALCULATED_FORMULA)} of {cells.file_name}, so the file does not hold its value. "
            "Recalculate and save the file in a spreadsheet program, or write values instead of formulas."
        )
    if errors := list(filter(_SPREADSHEET_ERROR.fullmatch, cells.text.labels)):
        raise DataError(
            f"{cells.format_location(errors[0])}, which is a spreadsheet's error. "
            f"Fix it, or read it as missing with {format_option(na=[*options.missing_markers, *errors])}."
        )


def build_text_hint(
    cells: TextCells, other_formats: Sequence[str], is_ambiguous: bool, options: DataFile
) -> str | None:
    """Return the hint to append to an error if the column proves unusable as text, or None if it is ordinary text.

    `other_formats` are the formats that parsed the column's other batches, and `is_ambiguous` is whether several
    formats parse `cells` to different values. Dates, measurements and placeholders among numbers raise a DataError
    immediately, because nothing later would prevent them from becoming a factor.
    """
    ignored_labels = COMMON_MISSING_MARKERS if options.missing_markers else ()
    labels = [label for label in cells.text.labels if label not in ignored_labels]
    sample = labels[:_SAMPLED_LABEL_COUNT]
    typed_sample = list(filter(_is_typed_label, sample))
    if not other_formats and (not typed_sample or 4 * len(typed_sample) < len(sample)):  # under a quarter
        return None
    cell_formats = other_formats or list_cell_formats(typed_sample[len(typed_sample) // 2], options)
    parses = {candidate: parse_labels(pa.array(labels, pa.string()), candidate, options) for candidate in cell_formats}
    best_format = min(parses, key=lambda candidate: parses[candidate].null_count)
    is_parsed = parses[best_format].is_valid().to_pylist()
    unparsed = [label for label, is_valid in zip(labels, is_parsed, strict=True) if not is_valid]
    if hint := _build_option_hint(cells, labels, unparsed, is_ambiguous, options):
        return hint
    if not unparsed:
        code = next((label for label in labels if label[0] == "0"), labels[0])
        return (
            f"{cells.format_location(code)}. Leading zeros mark a code, so it is text. "
            "For the numbers, write as.numeric(...)."
        )

    hint = _format_unparsed_hint(cells, unparsed, best_format, options)
    parsed_count = len(labels) - len(unparsed)
    is_date = "%Y" in best_format or "ISO" in best_format
    has_mixed_date_formats = is_date and parsed_count > 0 and all(map(list_date_formats, unparsed))
    is_mostly_typed = bool(other_formats) or len(unparsed) <= parsed_count or has_mixed_date_formats
    if best_format in DECIMAL_MARKS:
        is_fatal = 2 * parsed_count <= len(cells.text.labels) and _PLACEHOLDERS.issuperset(map(str.lower, unparsed))
    else:
        is_fatal = is_mostly_typed and (best_format != BOOLEAN or bool(other_formats) or parsed_count > 1)
    if is_fatal:
        raise _build_text_error(hint, cells, options)
    return hint if is_mostly_typed else None


def _is_typed_label(label: str) -> bool:
    return bool(_NUMBER_WITH_SYMBOL.match(label) or list_date_formats(label)) or label.lower() in ("true", "false")


def _build_option_hint(
    cells: TextCells, labels: Sequence[str], unparsed: Sequence[str], is_ambiguous: bool, options: DataFile
) -> str | None:
    """Return or raise a hint that names the options that parse all `labels` with digits. Return None if none does."""
    digit_labels = [label for label in labels if re.search(r"\d", label)]
    suspects, pattern = (labels, r"\d[-/.,]\d") if is_ambiguous else (unparsed, r"\d")
    example = next((label for label in suspects if re.search(pattern, label)), None)
    if example is None or 2 * len(digit_labels) <= len(labels):
        return None
    for alternatives in _iter_option_alternatives(example, digit_labels, options):
        fixes = [
            format_option(**changes)
            for changes in alternatives
            if _can_parse(digit_labels, replace(options, **changes), is_ambiguous)
        ]
        if fixes:
            reason = "can be read in more than one way" if len(fixes) > 1 else "needs an option"
            hint = f"{cells.format_location(example)}, which {reason}. Read it with {' or '.join(fixes)}."
            if "%y" in hint:
                hint += " The years 00 to 68 are then 2000 to 2068."
            if is_ambiguous or "dates" in alternatives[0] or len(unparsed) > max(_MAX_DOSE_LEVELS, len(labels) / 2):
                raise _build_text_error(hint, cells, options)
            return hint
    return None


def _format_unparsed_hint(cells: TextCells, unparsed: Sequence[str], cell_format: str, options: DataFile) -> str:
    if cell_format in DECIMAL_MARKS:
        expected = "a number"
    elif cell_format == BOOLEAN:
        expected = "TRUE or FALSE"
    else:
        expected = "a date like its others"
        if ":" in unparsed[0]:
            expected += " (perhaps only some have a zone or a time of day)"
    markers = [*options.missing_markers, *(label[:_MAX_QUOTED_LENGTH] for label in unparsed[:_MAX_DOSE_LEVELS])]
    hint = (
        f"{cells.format_location(unparsed[0])}, which is not {expected}. "
        f"Fix it, or read it as missing with {format_option(na=markers)}."
    )
    if len(unparsed) == 1 and (line_number := cells.get_line_number(unparsed[0])) == cells.line_numbers[0]:
        hint += f" If that row is part of the header, pass skip={line_number} with header=False and names=."
    return hint


def _build_text_error(hint: str, cells: TextCells, options: DataFile) -> DataError:
    text_option = format_option(text=[*options.text, cells.column_name])
    return DataError(f"{hint} If the column is meant as text, pass {text_option}.")


def _iter_option_alternatives(example: str, labels: Sequence[str], options: DataFile) -> Iterator[list[dict[str, Any]]]:
    """Yield groups of mutually exclusive option changes that might parse `example`, the simplest first."""
    yield [{"dates": date_format} for date_format in list_date_formats(example)]
    mark = "," if any("," in label for label in labels) else "."
    mark_changes = [{"thousands": mark, "decimal": None}, {"decimal": mark, "thousands": None}]
    yield mark_changes
    matches = filter(None, map(_NUMBER_WITH_SYMBOL.fullmatch, labels[:_SYMBOL_SAMPLE_SIZE]))
    for symbol, _ in Counter(symbol for match in matches for symbol in match.groups() if symbol).most_common(1):
        symbol_change = {"symbols": list(dict.fromkeys([*options.symbols, symbol]))}
        yield [symbol_change]
        yield [{**mark_change, **symbol_change} for mark_change in mark_changes]


def _can_parse(labels: Sequence[str], options: DataFile, is_ambiguous: bool) -> bool:
    return not isinstance(parse_column(pa.array(labels), options, DECIMAL_MARKS if is_ambiguous else ())[0], Text)
