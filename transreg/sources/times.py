"""Conversion of dates, times and durations to `Days`."""

import datetime
from typing import Any

import numpy as np
import pandas as pd
lazy import pyarrow as pa

from transreg.columns import MIXED_ZONES, Days

_SECONDS_PER_DAY = 86_400
_TIME_UNITS = ("s", "ms", "us", "ns")  # each is 1/1000 of the previous one


def to_days(column: Any) -> Days:
    """Return a pandas or NumPy column of datetimes, timedeltas or periods as days. A period is its start time."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = pd.PeriodIndex(column).to_timestamp()
    is_datetime = column.dtype.kind == "M"
    index = pd.DatetimeIndex(column) if is_datetime else pd.TimedeltaIndex(column)
    zone = get_zone_name(getattr(index, "tz", None))
    times = (index.tz_convert(None) if isinstance(index, pd.DatetimeIndex) and zone else index).to_numpy()
    ticks_per_day = _SECONDS_PER_DAY * 1000 ** _TIME_UNITS.index(np.datetime_data(times.dtype)[0])
    # Integer division makes the result independent of the storage unit.
    days, ticks = np.divmod(times.view(np.int64), ticks_per_day)
    return Days(np.where(np.isnat(times), np.nan, days + ticks / ticks_per_day), is_datetime, zone)


def get_zone_name(time_zone: datetime.tzinfo | None) -> str:
    """Return Arrow's name for `time_zone`, such as "Europe/Berlin" or "+01:00", or "" for None."""
    if time_zone is None:
        return ""
    try:
        name = str(pa.lib.tzinfo_to_string(time_zone))
    except pa.ArrowException, ValueError:
        return MIXED_ZONES
    return "UTC" if name == "+00:00" else name.rpartition("zoneinfo/")[2]  # dateutil gives the path of its zone file
