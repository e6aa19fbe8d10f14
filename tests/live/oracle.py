"""An R subprocess that returns reference outputs for cases."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

R_NOT_FOUND_MESSAGE = "R was not found: put Rscript on the PATH, or its path in RSCRIPT"


@dataclass(frozen=True, eq=False)
class ComparisonCase:
    """A fit, a smaller one to compare it with, and rows to predict. `options` are keywords of `lm` or `glm`."""

    name: str
    formula: str
    smaller: str
    data: pd.DataFrame
    new: pd.DataFrame
    options: dict = field(default_factory=dict)
    level: float = 0.95
    absorbed: tuple = ()

    @property
    def linear_options(self):
        return {name: value for name, value in self.options.items() if name not in ("family", "link")}

    @cached_property
    def request(self):
        tables = {"data": _encode_table(self.data), "new": _encode_table(self.new)}
        fits = {"formula": self.formula, "smaller": self.smaller, "na_action": "omit", **self.options}
        return {**tables, **fits, "level": self.level, "absorbed": self.absorbed}

    def __str__(self):
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        comparison = f"absorbing {self.absorbed}" if self.absorbed else f"against {self.smaller!r}"
        return f"{self.name}: {self.formula!r} on {len(self.data)} rows{options}, {comparison}"


def find_rscript():
    return shutil.which(os.path.expanduser(os.environ.get("RSCRIPT", "Rscript")))


class ROracle:
    def __enter__(self):
        self.process = subprocess.Popen(
            [find_rscript(), "--vanilla", Path(__file__).with_suffix(".R")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            env={**os.environ, "LC_ALL": "C.UTF-8", "LANGUAGE": "en", "OMP_NUM_THREADS": "1"},
        )
        return self

    def __exit__(self, *error):
        self.process.communicate()

    def observe(self, case, careful=False, jitter=0, any_order=False, **extra_fields):
        """Return R's outputs for `case`. With `careful`, R fits the numerically safe equivalent; see oracle.R."""
        return self._send_request(
            case.request | {"careful": careful, "jitter": jitter, "any_order": any_order} | extra_fields
        )

    def export(self, expression):
        """Return the R data set `expression`, or None if its package is not installed."""
        columns = self._send_request({"export": expression})
        return (
            None
            if "error" in columns
            else pd.DataFrame({name: _decode_column(**column) for name, column in columns.items()})
        )

    def _send_request(self, request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (reply := self.process.stdout.readline()):
            raise RuntimeError("R stopped. It needs to be version 4.3 or later, with jsonlite.")
        return json.loads(reply)


def _encode_table(table):
    return {name: _encode_column(series) for name, series in table.items()}


def _encode_column(series):
    kind = {"f": "numbers", "i": "numbers", "b": "logical", "M": "date"}.get(series.dtype.kind, "text")
    cells = (series.dt.strftime("%Y-%m-%d") if kind == "date" else series).astype(object)
    column = {"kind": kind, "values": cells.to_numpy(object, na_value=None).tolist()}
    if isinstance(series.dtype, pd.CategoricalDtype):
        column |= {"kind": "ordered" if series.cat.ordered else "factor", "levels": list(series.cat.categories)}
    return column


def _decode_column(kind, levels, values):
    if kind in ("factor", "ordered"):
        return pd.Categorical(values, levels, kind == "ordered")
    if kind == "date":
        return pd.to_datetime(values)
    return (
        np.array(values, float) if kind == "numbers" else pd.array(values, "boolean" if kind == "logical" else object)
    )
