import contextlib
import io
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from transreg import TransregError, active_call, lm
from transreg.public import public
from transreg.sources import progress


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


class FakeNotebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def columns(set_block_rows):
    set_block_rows(100)
    return {"x": np.arange(1000.0), "y": np.arange(1000.0) % 7}


def capture_stderr(stream, run_job):
    with contextlib.redirect_stderr(stream):
        run_job()
    return stream.getvalue()


@pytest.mark.parametrize("stream", [FakeTerminal, FakeNotebook])
def test_long_pass_draws_and_clears_progress_bar(columns, monkeypatch, stream):
    monkeypatch.setattr(active_call, "PROGRESS_DELAY_SECONDS", 0)
    text = capture_stderr(stream(), lambda: lm("y ~ x", columns))
    assert "transreg:  10%" in text
    assert "100/1.00k" in text
    assert "\n" not in text
    assert text.endswith(" \r")


def test_slow_call_of_short_passes_draws_and_clears_status_line(monkeypatch):
    stream = FakeTerminal()

    @public
    def fit_repeatedly():
        deadline = time.monotonic() + 60
        while ", pass " not in stream.getvalue() and time.monotonic() < deadline:
            lm("y ~ x", {"x": [1, 2, 3], "y": [1, 3, 2]})

    monkeypatch.setattr(active_call, "PROGRESS_DELAY_SECONDS", 0)
    text = capture_stderr(stream, fit_repeatedly)
    assert "transreg: fit_repeatedly [00:" in text
    assert ", pass " in text
    assert "transreg: lm" not in text
    assert text.endswith(" \r")


def test_dask_fit_shows_bar(columns, monkeypatch):
    data = pytest.importorskip("dask.dataframe").from_dict(columns, 4)
    monkeypatch.setattr(active_call, "PROGRESS_DELAY_SECONDS", 0)
    assert "250/1.00k" in capture_stderr(FakeTerminal(), lambda: lm("y ~ x", data))


def test_bar_without_unit_shows_percentage(monkeypatch):
    def run_job():
        with progress.ProgressBar() as bar:
            bar.advance(0.4)

    monkeypatch.setattr(active_call, "PROGRESS_DELAY_SECONDS", 0)
    assert "transreg:  40%" in capture_stderr(FakeTerminal(), run_job)


def test_nothing_is_written_when_redirected(columns, monkeypatch):
    monkeypatch.setattr(active_call, "PROGRESS_DELAY_SECONDS", 0)
    assert capture_stderr(io.StringIO(), lambda: lm("y ~ x", columns)) == ""


def test_short_pass_does_not_draw_or_import_tqdm(columns, monkeypatch):
    monkeypatch.setattr(active_call, "PROGRESS_DELAY_SECONDS", 3600)
    monkeypatch.setitem(sys.modules, "tqdm", None)
    assert capture_stderr(FakeTerminal(), lambda: lm("y ~ x", columns)) == ""


def test_error_closes_bar_and_thread_pool(columns, monkeypatch):
    def fail_late(x):
        return 1 / 0 if x.max() > 950 else x

    monkeypatch.setattr(active_call, "PROGRESS_DELAY_SECONDS", 0)
    with (
        contextlib.redirect_stderr(FakeTerminal()) as stream,
        pytest.raises(TransregError, match="fail_late failed") as caught,
    ):
        lm("y ~ fail_late(x)", columns, env={"fail_late": fail_late})
    assert caught.traceback  # still holds the pass's frames, as an interactive session would
    assert stream.getvalue().endswith(" \r")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("transreg")]


# Each part of the data takes a quarter of a second, and writes a dot when it is begun.
SLOW_FIT = """
import os, signal, sys, time
import numpy as np
from transreg import lm
from transreg.sources import source

def slow(x):
    if len(x) == 100:
        os.write(1, b".")
        time.sleep(0.25)
    return x

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits SIG_IGN
    data = {"x": np.arange(8000.0), "y": np.arange(8000.0) % 7}
    if sys.argv[1] == "memory":
        source.BLOCK_ROWS = 100
    else:
        import dask.dataframe
        data = dask.dataframe.from_dict(data, 80)
    if sys.argv[1] == "cluster":
        import distributed
        client = distributed.Client(
            host="127.0.0.1", dashboard_address="127.0.0.1:0", n_workers=1, threads_per_worker=1, memory_limit=0
        )
    try:
        lm("y ~ slow(x)", data, env={"slow": slow})
    except KeyboardInterrupt:
        os.write(1, b"interrupted")
        if sys.argv[1] == "cluster":  # the pass must be cancelled before the process exits
            while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
                time.sleep(0.05)
            client.shutdown()
"""


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
@pytest.mark.parametrize("storage", ["memory", "dask", "cluster"])
def test_ctrl_c_stops_fit_within_pass(tmp_path, storage):
    if storage != "memory":
        pytest.importorskip("distributed")
    (tmp_path / "fit.py").write_text(SLOW_FIT)
    environment = {**os.environ, "TRANSREG_THREADS": "2", "DASK_NUM_WORKERS": "2"}
    command = [sys.executable, tmp_path / "fit.py", storage]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, bufsize=0) as process:
        try:
            assert process.stdout.read(1) == b"."
            process.send_signal(signal.SIGINT)
            output = process.communicate(timeout=300)[0]
        finally:
            process.kill()
    assert b"interrupted" in output
    assert output.count(b".") < 60  # of the 80 parts in the first pass
    assert process.returncode == 0
