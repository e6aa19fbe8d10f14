"""Conversion of stored values to the labels of `Text` and `Factor` columns."""

import datetime
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from transreg.columns import Text, recode_labels
from transreg.printing.numbers import format_level_label


def format_label(item: object) -> str:
    """Return `item` as the name of a level, formatted as R's `as.character` does."""
    if isinstance(item, str):
        return str(item)
    if isinstance(item, bool | np.bool_):
        return "TRUE" if item else "FALSE"
    if isinstance(item, numbers.Real) and not isinstance(item, numbers.Integral):
        return format_level_label(float(str(item) if isinstance(item, np.floating) else item))
    if isinstance(item, datetime.datetime):
        return str(item).removesuffix(" 00:00:00")
    return str(item)


def deduplicate_labels(codes: Any, labels: Sequence[str | None]) -> Text:
    """Return a `Text` from `codes` into `labels`, which may repeat (as 1 and "1" do) or be None for missing."""
    distinct = tuple([label for label in dict.fromkeys(labels) if label is not None])
    return Text(recode_labels(Text(codes, tuple(labels)), distinct), distinct)  # type: ignore[arg-type]
