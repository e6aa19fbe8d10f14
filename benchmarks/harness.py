"""Time one task in transreg or in a peer, each in a separate process."""

import gc
import json
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

# After its first run, a contender repeats for the minimum time and count, unless that exceeds the maximum time.
MIN_REPEAT_SECONDS, MIN_RUN_COUNT, MAX_REPEAT_SECONDS = 0.6, 5, 2.0
MAX_FIRST_SECONDS = 10.0  # a longer first run is not repeated. pyfixest needs seconds to warm up
TIMEOUT_SECONDS = 90  # of a contender's process, with its setup


class R(NamedTuple):
    """R code that sees the data as `d`. Only `timed` is timed. `answer` converts its value, `result`, to numbers."""

    timed: str
    setup: str = ""
    answer: str = "result"
    packages: tuple[str, ...] = ()


class IsolatedPython(NamedTuple):
    """Python code for a peer that needs its own environment, whose interpreter is in `interpreter_variable`.

    The statements `setup` and the expressions `timed` and `answer` see the data as `d`, and `answer` sees `result`.
    """

    interpreter_variable: str
    timed: str
    setup: str = ""
    answer: str = "result"


class Python(NamedTuple):
    """`setup(data)` gives the argument of `timed`, and `answer` converts its result to numbers."""

    timed: Callable
    setup: Callable = lambda data: data
    answer: Callable = lambda result: result


@dataclass(frozen=True)
class Case:
    """`target` is the required speedup over the fastest peer, excluding `unranked_peers`, which are only displayed."""

    name: str
    target: float
    data: Callable[[], pd.DataFrame]
    transreg_job: Python
    peers: dict[str, Python | IsolatedPython | R]
    tolerance: float = 1e-6
    unranked_peers: tuple[str, ...] = ()


class Result(NamedTuple):
    seconds: float
    megabytes: float  # the rise in the process's peak resident memory
    answer: list[float] | None


TIMED_OUT = Result(TIMEOUT_SECONDS, 0, None)


def measure_contender(contender, data, once=False):
    """Return the result of `contender` on `data`, or None if it is not installed. `once` disables repeats."""
    try:
        if isinstance(contender, R):
            return _measure_r(contender, data, once)
        if isinstance(contender, IsolatedPython):
            return _measure_isolated(contender, data, once)
    except subprocess.TimeoutExpired:
        return TIMED_OUT
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(time_contender(contender, data, once)))
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(TIMEOUT_SECONDS) else TIMED_OUT
    finally:
        child.kill()
        child.join()


def time_contender(contender, data, once):
    warnings.simplefilter("ignore")
    try:
        argument = contender.setup(data)
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident size
        before, times = _get_peak_megabytes(), []
        while not times or (not once and _should_repeat(times)):
            result = None
            start = time.perf_counter()
            result = contender.timed(argument)
            times.append(time.perf_counter() - start)
    except ModuleNotFoundError:
        return None
    memory_increase = _get_peak_megabytes() - before
    return Result(min(times), memory_increase, np.asarray(contender.answer(result), float).ravel().tolist())


def _should_repeat(times):
    repeat_seconds = sum(times[1:])
    is_incomplete = len(times) < MIN_RUN_COUNT or repeat_seconds < MIN_REPEAT_SECONDS
    return is_incomplete and times[0] < MAX_FIRST_SECONDS and repeat_seconds < MAX_REPEAT_SECONDS


def _get_peak_megabytes():
    return (
        next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
        / 1024
    )


def _measure_isolated(contender, data, once):
    interpreter = os.environ.get(contender.interpreter_variable)
    if not interpreter:
        return None
    with tempfile.TemporaryDirectory() as directory:
        data.to_parquet(Path(directory, "data.parquet"))
        Path(directory, "job.json").write_text(json.dumps({**contender._asdict(), "once": once}))
        command = [interpreter, Path(__file__).with_name("isolated_runner.py"), directory]
        subprocess.run(command, check=True, timeout=TIMEOUT_SECONDS)
        return _read_result(directory)


def _read_result(directory):
    """Return the result that a subprocess wrote to `directory`, or None if its peer is not installed."""
    path = Path(directory, "result.json")
    return Result(**json.loads(path.read_text())) if path.exists() else None


def _measure_r(contender, data, once):
    rscript = shutil.which(os.environ.get("RSCRIPT", "Rscript"))
    if rscript is None:
        return None
    with tempfile.TemporaryDirectory() as directory:
        columns = []
        for number, (name, column) in enumerate(data.items()):
            numeric = pd.api.types.is_numeric_dtype(column)
            categories = None if numeric else column.astype("category").cat
            values = column if numeric else categories.codes.where(column.notna()) + 1
            values.to_numpy(float, na_value=np.nan).tofile(Path(directory, str(number)))
            levels = [] if numeric else [str(level) for level in categories.categories]
            columns.append({"name": name, "levels": levels, "factor": isinstance(column.dtype, pd.CategoricalDtype)})
        job = {
            **contender._asdict(),
            "columns": columns,
            "rows": len(data),
            "min_repeat_seconds": MIN_REPEAT_SECONDS,
            "min_run_count": MIN_RUN_COUNT,
            "max_repeat_seconds": MAX_REPEAT_SECONDS,
            "max_first_seconds": 0 if once else MAX_FIRST_SECONDS,
        }
        Path(directory, "job.json").write_text(json.dumps(job))
        command = [rscript, Path(__file__).with_name("harness.R"), directory]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=TIMEOUT_SECONDS)
        return _read_result(directory)
