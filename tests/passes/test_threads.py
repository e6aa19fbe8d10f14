"""BLAS is held to one thread, whether its count belongs to the process or to each thread."""

import threading
from types import SimpleNamespace

import pytest

from transreg.errors import capture_warnings, warn
from transreg.passes import threads


class FakeBlasLibrary:
    def __init__(self, api, state):
        self.internal_api, self.state = api, state

    @property
    def num_threads(self):
        return getattr(self.state, "count", 4)

    def set_num_threads(self, count):
        self.state.count = count


@pytest.mark.parametrize(
    "library", [FakeBlasLibrary("mkl", threading.local()), FakeBlasLibrary("openblas", SimpleNamespace())]
)
def test_every_thread_is_limited_and_then_restored(library, monkeypatch):
    monkeypatch.setattr(threads, "_load_blas_libraries", lambda: [library])
    monkeypatch.setattr(threads, "_select_blas_libraries", threads._select_blas_libraries.__wrapped__)
    thread_counts = []

    def record_thread_count():
        with threads.serial_blas:
            thread_counts.append(library.num_threads)

    with threads.serial_blas:
        thread_counts += threads.map_in_order(lambda _: library.num_threads, range(3), 2)
        (thread := threading.Thread(target=record_thread_count)).start()
        thread.join()
        thread_counts.append(library.num_threads)
    assert thread_counts == [1] * 5 and library.num_threads == 4


def test_capture_warnings_reaches_worker_threads():
    with capture_warnings() as messages:
        list(threads.map_in_order(warn, ["a", "b", "c"], 2))
    assert sorted(messages) == ["a", "b", "c"]
