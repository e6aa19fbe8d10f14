"""Conversion between instants and local times in a time zone. Both are represented as days since 1970."""

import re
from dataclasses import replace
from datetime import UTC, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from transreg.columns import MIXED_ZONES, Days, Floats
from transreg.errors import DataError

_UTC_OFFSET_PATTERN = re.compile(r"([-+])(\d\d):(\d\d)")
MILLISECONDS_PER_DAY = 86_400_000
_ZONE_RULE_RANGE_DAYS = -90_000.0, 90_000.0  # the days for which pandas knows a zone's rules: the years 1723 to 2216


class NaiveTime(float):
    """A constant date or time with no time zone. It takes the zone of the column that it is compared with."""


def load_time_zone(zone: str) -> tzinfo:
    if zone == "UTC":
        return UTC
    if zone == MIXED_ZONES:
        raise DataError(
            "these times have no single named zone, so their calendar is unknown. Give the column one, as in "
            'pd.to_datetime(column, utc=True).dt.tz_convert("Europe/Berlin").'
        )
    try:
        if offset := _UTC_OFFSET_PATTERN.fullmatch(zone):
            return timezone(int(offset[1] + "1") * timedelta(hours=int(offset[2]), minutes=int(offset[3])))
        return ZoneInfo(zone)
    except KeyError, ValueError, OSError:
        raise DataError(f"this machine has no time zone named {zone:.60}. Run: pip install tzdata") from None


def to_local_times(times: Days) -> Floats:
    """Return `times` as naive local times in their own zone."""
    if times.zone in ("", "UTC"):
        return times.values
    instants = _to_datetime_index(times.values)
    local_times = instants.tz_localize(UTC).tz_convert(load_time_zone(times.zone)).tz_localize(None)
    return _add_offsets(times.values, local_times - instants)


def to_time_zone(times: Days, zone: str) -> Days:
    """Return the instants `times` in `zone`. Naive times are interpreted as local times in `zone`.

    An ambiguous local time maps to the earlier instant, and a nonexistent one to the instant of the transition.
    """
    if times.zone or zone in ("", "UTC"):
        return replace(times, zone=zone)
    local_times = _to_datetime_index(times.values)
    instants = local_times.tz_localize(
        load_time_zone(zone), ambiguous=np.ones(len(local_times), bool), nonexistent="shift_forward"
    )
    return Days(_add_offsets(times.values, instants.tz_convert(None) - local_times), True, zone)


def _to_datetime_index(days: Floats) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(
        np.rint(np.nan_to_num(days).clip(*_ZONE_RULE_RANGE_DAYS) * MILLISECONDS_PER_DAY).astype("M8[ms]")
    )


def _add_offsets(days: Floats, offsets: pd.TimedeltaIndex) -> Floats:
    """Return `days + offsets`, computed in integer milliseconds so that midnight does not round to the previous day."""
    day_counts, milliseconds = np.divmod(
        np.rint(days * MILLISECONDS_PER_DAY) + offsets.as_unit("ms").to_numpy().view(np.int64), MILLISECONDS_PER_DAY
    )
    return np.where(np.isfinite(days), day_counts + milliseconds / MILLISECONDS_PER_DAY, days)
