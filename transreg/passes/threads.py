"""Parallel work on blocks, with BLAS limited to one thread to avoid oversubscription."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import Any

import numpy as np
lazy from threadpoolctl import ThreadpoolController

from transreg.errors import TransregError

_MAX_THREAD_COUNT = 8  # beyond this the threads mostly wait for the interpreter lock

# Freeing this array raises glibc's dynamic mmap threshold. Otherwise every block would page-fault its scratch space in
# again, which doubles the time of a pass. The array's pages are never touched, so it costs nothing.
np.empty(2**24, np.uint8)


class _SerialBlas:
    """A re-entrant context manager that limits BLAS to one thread.

    Most libraries have one thread count per process, which the first caller to enter lowers and the last to exit
    restores. MKL and OpenMP have a count per thread, which every caller sets and restores itself.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_count = 0
        self._saved_counts: list[int] = []
        self._thread_state = threading.local()

    def __enter__(self) -> None:
        vars(self._thread_state).setdefault("saved_counts", []).append(
            _limit_to_one_thread(_select_blas_libraries(by_thread=True))
        )
        with self._lock:
            if not self._active_count:
                self._saved_counts = _limit_to_one_thread(_select_blas_libraries(by_thread=False))
            self._active_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._active_count -= 1
            if not self._active_count:
                _set_thread_counts(_select_blas_libraries(by_thread=False), self._saved_counts)
        if saved_counts := vars(self._thread_state).get("saved_counts"):  # a generator may be closed on another thread
            _set_thread_counts(_select_blas_libraries(by_thread=True), saved_counts.pop())

    def __reduce__(self) -> str:
        return "serial_blas"  # unpickles as the receiving process's singleton


serial_blas = _SerialBlas()


def get_thread_count() -> int:
    """Return TRANSREG_THREADS if it is set, and otherwise the number of cores available to this process."""
    if setting := os.environ.get("TRANSREG_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise TransregError(f"TRANSREG_THREADS must be a whole number of at least 1, not {setting!r}.")
        return int(setting)
    return min(os.process_cpu_count() or 1, _MAX_THREAD_COUNT)


@np.errstate(all="ignore")
def call_without_float_warnings[A, B](function: Callable[[A], B], item: A) -> B:
    """Return `function(item)` with NumPy's floating-point warnings off.

    Non-finite values are reported later, by row.
    """
    return function(item)


def map_in_order[A, B](function: Callable[[A], B], items: Iterable[A], threads: int) -> Generator[B]:
    """Yield `function(item)` for `items` in order, computed on `threads` threads in copies of the caller's context.

    About two items per thread are in flight, so memory is bounded and an interrupt takes effect promptly.
    """
    if threads == 1:
        yield from (call_without_float_warnings(function, item) for item in items)
        return
    pool = ThreadPoolExecutor(threads, "transreg", _limit_to_one_thread, (_select_blas_libraries(by_thread=True),))
    pending: deque[Future[B]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(copy_context().run, call_without_float_warnings, function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def merge_in_tree[B](summaries: Iterable[B], merge: Callable[[B, B], B]) -> B:
    """Return `summaries` merged pairwise in a fixed binary tree: reproducible, with rounding error O(log n)."""
    stack: list[B] = []
    for count, summary in enumerate(summaries, 1):
        stack.append(summary)
        for _ in range((count & -count).bit_length() - 1):
            stack[-2:] = [merge(*stack[-2:])]
    while len(stack) > 1:
        stack[-2:] = [merge(*stack[-2:])]
    return stack[0]


def _limit_to_one_thread(libraries: list[Any]) -> list[int]:
    """Set each of `libraries` to one thread, and return their previous thread counts."""
    previous_counts = [library.num_threads for library in libraries]
    _set_thread_counts(libraries, [1] * len(previous_counts))
    return previous_counts


def _set_thread_counts(libraries: list[Any], counts: list[int]) -> None:
    for library, count in zip(libraries, counts, strict=True):
        library.set_num_threads(count)
        # For OpenBLAS, threadpoolctl ignores every thread but the first to set a count, and another may restore it.
        if hasattr(library, "clear_controlling_thread"):
            library.clear_controlling_thread()


@cache
def _select_blas_libraries(by_thread: bool) -> list[Any]:
    """Return the BLAS libraries whose thread count is per thread if `by_thread`, and otherwise per process."""
    return [
        library
        for library in _load_blas_libraries()
        if by_thread == (library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp")
    ]


@cache
def _load_blas_libraries() -> Any:
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be found)

    return ThreadpoolController().select(user_api="blas").lib_controllers
