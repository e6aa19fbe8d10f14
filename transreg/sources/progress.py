"""A progress bar for long passes, drawn only on a terminal or in a notebook."""

import time
from collections.abc import Generator, Iterable
from typing import Any, Protocol

lazy from tqdm import tqdm  # the text bar, which a notebook shows without an extension

from transreg.active_call import active_call, is_interactive, is_progress_due


class _HasSize(Protocol):
    @property
    def size(self) -> int: ...


class ProgressBar:
    """Counts work towards `total`, which is None if unknown. Without a `unit`, only the percentage is displayed."""

    def __init__(self, total: float | None = 1.0, unit: str = "") -> None:
        self._total, self._unit, self._completed = total, unit, 0.0
        self._start_time = time.monotonic()
        self._bar: Any = None
        self._call = active_call.get()

    def advance(self, amount: float) -> None:
        self._completed += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif is_progress_due(self._start_time) and is_interactive():
            if self._call:
                self._call.count_bar(1)
            self._bar = tqdm(
                desc="transreg",
                total=self._total,
                initial=self._completed,
                unit=f" {self._unit}",
                unit_scale=True,
                bar_format=None if self._unit else "{l_bar}{bar}| [{elapsed}<{remaining}]",
                leave=False,
            )

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
            if self._call:
                self._call.count_bar(-1)


def track_progress[B: _HasSize](blocks: Iterable[B], total: int | None) -> Generator[B]:
    """Yield `blocks`, advancing a progress bar towards `total` rows as each is consumed."""
    with ProgressBar(total, "rows") as progress:
        for block in blocks:
            yield block
            progress.advance(block.size)
