"""The cases in classics.txt: formulas in the style of textbooks, on R's own data sets."""

import ast
from pathlib import Path

from .oracle import ComparisonCase


def iter_classic_cases(oracle, path=None):
    """`[expression]` names the data for the lines below it. Each is a formula, then `; argument = value` for lm."""
    lines = Path(path or Path(__file__).with_suffix(".txt")).read_text("utf-8").splitlines()
    for line in (line for line in lines if line and not line.startswith("#")):
        if line.startswith("["):
            name, data = line[1:-1], oracle.export(line[1:-1])
        elif data is not None:
            formula, *arguments = line.split(" ; ")
            options = dict(argument.split(" = ", 1) for argument in arguments)
            if "contrasts" in options:
                options["contrasts"] = ast.literal_eval(options["contrasts"])
            new = data.iloc[[len(data) * k // 5 for k in (4, 1, 2)]]
            yield ComparisonCase(name, formula, f"{formula.partition('~')[0]}~ 1", data, new, options)
