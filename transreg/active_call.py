"""The outermost call of a public function that is running, and its status line.

One background thread draws the function's name, its elapsed time and its passes once it has run for a second, so a verb
needs no code of its own to show progress. The thread exists only on a terminal or in a notebook, and exits when idle.
"""

import os
import sys
import threading
import time
from contextvars import ContextVar
from typing import Any

lazy from tqdm import tqdm

PROGRESS_DELAY_SECONDS = 1.0  # of work before a status line or a progress bar appears
_REFRESH_SECONDS = 0.2


class ActiveCall:
    """The state of a call of the function `name`. The status line is hidden while `bar_count` progress bars are open.

    `verified` has the objects whose checksums this call has already computed.
    """

    def __init__(self, name: str) -> None:
        self.name, self.pass_count, self.bar_count = name, 0, 0
        self.verified: set[object] = set()
        self._start_time = time.monotonic()
        self._line: Any = None
        self._is_displayed = is_interactive()
        if self._is_displayed:
            _display.add_call(self)

    def count_bar(self, change: int) -> None:
        """Record that a progress bar has opened (`change` is 1) or closed (-1)."""
        with _display.lock:
            self.bar_count += change
            self._erase_line()

    def close(self) -> None:
        if self._is_displayed:
            with _display.lock:
                _display.calls.discard(self)
                self._erase_line()

    def draw_line(self) -> None:
        """Draw or refresh the status line, if it is due. The caller holds the display's lock."""
        if self.bar_count or not is_progress_due(self._start_time):
            return
        passes = f", pass {self.pass_count:,}" if self.pass_count else ""
        text = f"transreg: {self.name} [{tqdm.format_interval(time.monotonic() - self._start_time)}{passes}]"
        if self._line is None:
            self._line = tqdm(desc=text, bar_format="{desc}", leave=False)
        else:
            self._line.set_description_str(text)

    def _erase_line(self) -> None:
        if self._line is not None:
            self._line.close()
            self._line = None


class _StatusDisplay:
    """The thread that refreshes the status lines of `calls`. Short calls in a loop share it."""

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self.lock = threading.RLock()
        self.calls: set[ActiveCall] = set()
        self._thread: threading.Thread | None = None

    def add_call(self, call: ActiveCall) -> None:
        with self.lock:
            self.calls.add(call)
            if self._thread is None:
                self._thread = threading.Thread(target=self._refresh_until_idle, name="status-line", daemon=True)
                self._thread.start()

    def _refresh_until_idle(self) -> None:
        while True:
            time.sleep(_REFRESH_SECONDS)
            with self.lock:
                if not self.calls:
                    self._thread = None
                    return
                for call in self.calls:
                    call.draw_line()


_display = _StatusDisplay()
if hasattr(os, "register_at_fork"):  # a child process inherits the lock, but not the thread that may hold it
    os.register_at_fork(after_in_child=_display.reset_state)

active_call: ContextVar[ActiveCall | None] = ContextVar("active_call", default=None)


def count_pass() -> None:
    """Add a pass over the data to the active call's status line."""
    if call := active_call.get():
        call.pass_count += 1


def is_progress_due(start_time: float) -> bool:
    """Return whether work that began at the monotonic `start_time` has run long enough to show its progress."""
    return time.monotonic() - start_time >= PROGRESS_DELAY_SECONDS


def is_interactive() -> bool:
    """Return whether standard error is a terminal or a notebook."""
    stream = sys.stderr
    try:
        return type(stream).__module__.startswith("ipykernel") or stream.isatty()
    except AttributeError, ValueError:  # it is None, a minimal writer, or closed
        return False
