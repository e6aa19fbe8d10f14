"""Cross-validate `suggest` on twenty real data sets, against the plain model and a smooth in every numeric predictor.

Usage: python benchmarks/suggestions.py [NAME ...]. It needs Rscript on the PATH, with MASS, carData, AER, ISLR and
faraway. The search is repeated in each fold. The exit status is 1 if `suggest` misses either target.
"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import transreg as tr

FOLD_COUNT = 5
MAX_PLAIN_RATIO = 1.15
BASIS_SIZE = 10  # a predictor with fewer distinct values stays linear in the additive model

# The R package and the plain formula of each data set.
DATA_SETS = {
    "airquality": ("datasets", "Ozone ~ Solar.R + Wind + Temp"),
    "cars": ("datasets", "dist ~ speed"),
    "mtcars": ("datasets", "mpg ~ wt + hp"),
    "trees": ("datasets", "Volume ~ Girth + Height"),
    "quakes": ("datasets", "stations ~ mag + depth"),
    "mcycle": ("MASS", "accel ~ times"),
    "Boston": ("MASS", "medv ~ lstat + rm + crim + dis + nox + ptratio"),
    "Cars93": ("MASS", "Price ~ Horsepower + Weight + Origin"),
    "birthwt": ("MASS", "bwt ~ age + lwt + smoke + ht + ui"),
    "Prestige": ("carData", "prestige ~ income + education + women"),
    "Salaries": ("carData", "salary ~ yrs.since.phd + yrs.service + rank + discipline"),
    "UN": ("carData", "infantMortality ~ ppgdp + pctUrban"),
    "CPS1985": ("AER", "wage ~ education + experience + gender"),
    "HousePrices": ("AER", "price ~ lotsize + bedrooms + bathrooms + stories + aircon"),
    "CASchools": ("AER", "read ~ income + english + lunch + expenditure"),
    "Auto": ("ISLR", "mpg ~ horsepower + weight + year"),
    "Credit": ("ISLR", "Balance ~ Income + Limit + Age + Student"),
    "Hitters": ("ISLR", "Salary ~ Hits + Walks + Years + CRBI"),
    "teengamb": ("faraway", "gamble ~ sex + status + income + verbal"),
    "ozone": ("faraway", "O3 ~ temp + ibh + humidity + doy"),
}


def export_data_sets(names, output_directory):
    """Write each data set in `names` to a CSV file in `output_directory`, with one call of Rscript."""
    script = "; ".join(
        f'data({name}, package = "{DATA_SETS[name][0]}"); write.csv({name}, "{name}.csv", row.names = FALSE)'
        for name in names
    )
    subprocess.run(["Rscript", "-"], input=script, text=True, cwd=output_directory, check=True)


def fit_models(formula, training):
    """Return the plain model, the additive model and the suggestion."""
    response, right_side = formula.split(" ~ ")
    terms = [
        f"s({name})" if training[name].dtype.kind in "if" and training[name].nunique() >= BASIS_SIZE else name
        for name in right_side.split(" + ")
    ]
    plain = tr.lm(formula, training)
    return plain, tr.gam(f"{response} ~ {' + '.join(terms)}", training), tr.suggest(plain).best


def cross_validate(formula, data, seed=0):
    """Return the root mean square error of each of the three models' predicted means on held-out rows."""
    response, right_side = formula.split(" ~ ")
    data = data[[response, *right_side.split(" + ")]].dropna()
    folds, squares = np.random.default_rng(seed).permutation(len(data)) % FOLD_COUNT, np.zeros(3)
    for fold in range(FOLD_COUNT):
        held_out = data[folds == fold]
        for index, model in enumerate(fit_models(formula, data[folds != fold])):
            predicted = tr.predict(model, held_out, scale="original", target="mean")
            squares[index] += np.sum((held_out[response].to_numpy() - np.asarray(predicted)) ** 2)
    return np.sqrt(squares / len(data))


def main():
    warnings.simplefilter("ignore")  # held-out rows are often outside the training range
    names, ratios = sys.argv[1:] or list(DATA_SETS), []
    print("| data | smooths | `suggest` |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        export_data_sets(names, directory)
        for name in names:
            errors = cross_validate(DATA_SETS[name][1], pd.read_csv(Path(directory, f"{name}.csv")))
            ratios.append(errors[1:] / errors[0])
            print(f"| `{name}` | {ratios[-1][0]:.3f} | {ratios[-1][1]:.3f} |", flush=True)
    means, worst = np.exp(np.log(ratios).mean(axis=0)), np.max(ratios, axis=0)
    print(f"| geometric mean | {means[0]:.3f} | {means[1]:.3f} |\n| worst | {worst[0]:.3f} | {worst[1]:.3f} |")
    return int(not (means[1] <= means[0] and worst[1] < MAX_PLAIN_RATIO))


if __name__ == "__main__":
    sys.exit(main())
