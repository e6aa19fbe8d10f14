"""The coverage and width of 90% prediction intervals on held-out rows of ten real data sets from R's packages.

python benchmarks/intervals.py

It needs Rscript (or $RSCRIPT) with AER, ISLR and MASS. Each row is held out once, in five seeded folds.
"""

import os
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import transreg as tr

LEVEL, TOLERANCE, FOLD_COUNT = 0.9, 0.04, 5
CASES = [  # package, data set, response, formula, family
    ("AER", "CPS1988", "wage", "wage ~ education + poly(experience, 2) + ethnicity + smsa + region + parttime", None),
    (
        "AER",
        "HousePrices",
        "price",
        "price ~ lotsize + bedrooms + bathrooms + stories + aircon + garage + prefer",
        None,
    ),
    ("AER", "CASchools", "read", "read ~ income + english + lunch + expenditure", None),
    ("AER", "NMES1988", "visits", "visits ~ health + chronic + hospital + gender + school + insurance", "poisson"),
    ("ISLR", "Wage", "wage", "log(wage) ~ ns(age, 3) + year + education + jobclass + maritl", None),
    ("ISLR", "College", "Apps", "Apps ~ Private + F.Undergrad + Top10perc + Outstate + Expend", None),
    ("ISLR", "Auto", "mpg", "mpg ~ horsepower + weight + year", None),
    ("ISLR", "Credit", "Limit", "Limit ~ log(Income) + Cards + Age + Student", "Gamma"),
    ("MASS", "Boston", "medv", "log(medv) ~ lstat + rm + crim + nox + dis + ptratio", None),
    ("datasets", "quakes", "stations", "stations ~ mag + depth", "poisson"),
]


def export_data(directory):
    """Write each data set to `directory` as CSV."""
    script = "; ".join(
        f'data({name}, package = "{package}"); write.csv({name}, "{name}.csv", row.names = FALSE)'
        for package, name, *_ in CASES
    )
    subprocess.run([os.environ.get("RSCRIPT", "Rscript"), "-e", script], cwd=directory, check=True)


def predict_held_out(data, formula, family):
    """Return each method's interval for every row of `data`, from the fit to the other folds."""
    folds = np.random.default_rng(0).permutation(len(data)) % FOLD_COUNT
    bands = {"calibrated": [], "normal": []}
    for fold in range(FOLD_COUNT):
        training, held_out = data[folds != fold], data[folds == fold]
        model = tr.lm(formula, training) if family is None else tr.glm(formula, training, family, "log")
        for method, parts in bands.items():
            parts.append(
                tr.predict(model, held_out, interval="prediction", method=method, level=LEVEL, scale="original")
            )
    return {method: pd.concat(parts).sort_index() for method, parts in bands.items()}


def format_scores(band, observed):
    """Return the cells for one method. A star marks coverage over two standard errors outside the tolerance."""
    is_covered = observed.between(band["lwr"], band["upr"])
    thirds = [third for _, third in is_covered.groupby(pd.qcut(band["fit"].rank(method="first"), 3))]

    def format_coverage(values):
        allowance = TOLERANCE + 2 * np.sqrt(LEVEL * (1 - LEVEL) / len(values))
        return f"{100 * values.mean():.0f}" + ("\\*" if abs(values.mean() - LEVEL) > allowance else "")

    width = float(f"{(band['upr'] - band['lwr']).mean():.3g}")
    return f"{format_coverage(is_covered)} | {', '.join(map(format_coverage, thirds))} | {width:,g}"


def main():
    warnings.filterwarnings("ignore", "the fit extrapolates")
    print("| data | model | rows | calibrated: % | by third | width | normal: % | by third | width |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        export_data(directory)
        for _, name, response, formula, family in CASES:
            data = pd.read_csv(Path(directory, f"{name}.csv"))
            cells = (format_scores(band, data[response]) for band in predict_held_out(data, formula, family).values())
            label = f"`{formula.partition(' ~')[0]}`" + (f", {family}" if family else "")
            print(f"| {name} | {label} | {len(data):,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
