"""Small classic data sets, as R has them. docs/datasets.md credits their sources.

>>> load("cars").shape
(50, 2)
"""

from importlib import resources

import pandas as pd

from transreg.errors import TransregError, format_list, suggest_name

__all__ = ["load", "names"]

# Each data set's factors, with their levels in R's order.
_FACTORS: dict[str, dict[str, list[str]]] = {
    "airquality": {},
    "cars": {},
    "Fatalities": {},
    "iris": {"Species": ["setosa", "versicolor", "virginica"]},
    "mpg": {},
    "mtcars": {},
    "PSID1976": {"participation": ["no", "yes"]},
    "ToothGrowth": {"supp": ["OJ", "VC"]},
    "trees": {},
    "warpbreaks": {"wool": ["A", "B"], "tension": ["L", "M", "H"]},
}


def names() -> list[str]:
    """Return the names that `load` accepts.

    >>> names()
    ['airquality', 'cars', 'Fatalities', 'iris', 'mpg', 'mtcars', 'PSID1976', 'ToothGrowth', 'trees', 'warpbreaks']
    """
    return list(_FACTORS)


def load(name: str) -> pd.DataFrame:
    """Return a new copy of the bundled data set `name`, with R's factors as categoricals.

    >>> load("cars").head(2)
       speed  dist
    0      4     2
    1      4    10
    """
    if not isinstance(name, str) or name not in _FACTORS:
        hint = suggest_name(str(name), _FACTORS)
        raise TransregError(
            f"there is no data set named {name!r}.{hint} The data sets are {format_list(names(), len(_FACTORS))}."
        )
    with resources.files(__name__).joinpath(f"{name}.csv").open("rb") as file:
        frame = pd.read_csv(file, index_col=0 if name == "mtcars" else None)
    return frame.astype({column: pd.CategoricalDtype(levels) for column, levels in _FACTORS[name].items()})
