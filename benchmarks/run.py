"""Time transreg and the installed peers, and print a Markdown table. Linux only.

    python benchmarks/run.py                 every group
    python benchmarks/run.py fits -k spline  the cases of one group with a word in their name

R is found on the PATH or through RSCRIPT. glum, hea and mgcv-rust run under the interpreters GLUM_PYTHON,
HEA_PYTHON and MGCV_RUST_PYTHON.
A peer that is not found is skipped. Exits with 1 if any peer's answer differs.
"""

import argparse
import importlib
import sys
from pathlib import Path

import numpy as np
from harness import TIMED_OUT, measure_contender

GROUPS = sorted(path.stem for path in Path(__file__).with_name("cases").glob("*.py"))


def run_case(case, options):
    """Return the table row for `case`, and whether every answer agreed."""
    data = case.data()
    actual = measure_contender(case.transreg_job, data, options.check)
    requested_peers = {
        name: peer for name, peer in case.peers.items() if options.peers is None or name in options.peers
    }
    peers = {
        name: result
        for name, peer in requested_peers.items()
        if (result := measure_contender(peer, data, options.check))
    }
    finished = {name: result for name, result in peers.items() if result is not TIMED_OUT}
    differing = [name for name in finished if not _is_close(actual.answer, finished[name].answer, case.tolerance)]
    ranked_seconds = [result.seconds for name, result in finished.items() if name not in case.unranked_peers]
    ratio = min(ranked_seconds) / actual.seconds if ranked_seconds else np.nan
    status = f"DIFFERS from {', '.join(differing)}" if differing else "short" if ratio < case.target else ""
    others = "; ".join(
        f"{name} {_format_cost(result)}" for name, result in sorted(peers.items(), key=lambda item: item[1].seconds)
    )
    cells = case.name, _format_cost(actual), others, _format_number(ratio), _format_number(case.target), status
    return f"| {' | '.join(cells)} |", not differing


def _is_close(actual, peer, tolerance):
    actual, peer = np.array(actual, float), np.array(peer, float)
    return actual.shape == peer.shape and np.allclose(actual, peer, rtol=tolerance, atol=0, equal_nan=True)


def _format_cost(result):
    if result is TIMED_OUT:
        return f"timed out at {result.seconds} s"
    return f"{_format_number(result.seconds * 1000)} ({max(result.megabytes, 0):,.0f})"


def _format_number(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", help=f"any of: {', '.join(GROUPS)}")
    parser.add_argument("-k", default="", help="only cases with this in their name")
    parser.add_argument("--peers", nargs="*", help="only these peers; with no names, transreg alone")
    parser.add_argument("--check", action="store_true", help="run everything once, only to see that answers agree")
    options, agreed = parser.parse_args(), True
    for group in options.groups or GROUPS:
        print(f"\n| {group} | transreg, ms (MB) | peers, ms (MB) | ratio | target | |\n|---|--:|---|--:|--:|---|")
        for case in importlib.import_module(f"cases.{group}").CASES:
            if options.k in case.name:
                line, is_equal = run_case(case, options)
                print(line, flush=True)
                agreed &= is_equal
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
