"""Measure one `IsolatedPython` contender for harness.py. It runs under the peer's interpreter, without transreg."""

import json
import sys
from pathlib import Path

import pandas as pd
from harness import Python, time_contender


def main():
    directory = Path(sys.argv[1])
    job = json.loads((directory / "job.json").read_text())
    timed_code = compile(job["timed"], "<timed>", "eval")
    namespace = {"d": pd.read_parquet(directory / "data.parquet")}
    contender = Python(
        timed=lambda _: eval(timed_code, namespace),
        setup=lambda _: exec(job["setup"], namespace),
        answer=lambda result: eval(job["answer"], {**namespace, "result": result}),
    )
    if result := time_contender(contender, None, job["once"]):
        (directory / "result.json").write_text(json.dumps(result._asdict()))


if __name__ == "__main__":
    main()
