"""Predefined names: constants, Python synonyms of functions, and the functions rejected for not being row-wise."""

import math
import string

from transreg.columns import Contrast
from transreg.transforms.contrasts import CONTRAST_FAMILIES
from transreg.transforms.dates import MONTHS
from transreg.transforms.expression import ConstantValue

_MODULES = ("np", "numpy", "math")
_PACKAGES = ("base", "stats", "splines")

KEYWORD_VALUES: dict[str, ConstantValue] = {
    "TRUE": True,
    "FALSE": False,
    "NULL": None,
    "": None,
    "Inf": math.inf,
}  # any other is NA

CONSTANTS: dict[str, ConstantValue] = {
    "T": True,
    "F": False,
    "True": True,
    "False": False,
    "None": None,
    "pi": math.pi,
    "letters": tuple(string.ascii_lowercase),
    "LETTERS": tuple(string.ascii_uppercase),
    "month.name": MONTHS,
    "month.abb": tuple(month[:3] for month in MONTHS),
    **dict.fromkeys(("NA_real_", "NA_integer_", "NA_character_"), math.nan),
    **{f"{module}.{name}": getattr(math, name) for module in _MODULES for name in ("pi", "e", "inf", "nan")},
    **{family: Contrast(family) for family in CONTRAST_FAMILIES},
}

# Inside C() only: R's short names, and patsy's.
SHORT_CONTRASTS = {
    spelling: Contrast(family) for family in CONTRAST_FAMILIES for spelling in (family[6:], family[6:].capitalize())
}

_SHARED_ELEMENTARY_NAMES = "log log2 log10 log1p exp expm1 sqrt abs sign sin cos tan sinh cosh tanh floor trunc round"
_SHARED_OTHER_NAMES = "asin acos atan asinh acosh atanh atan2 mean median min max sum quantile"
_PYTHON_SYNONYMS = {
    **{name: name for name in f"{_SHARED_ELEMENTARY_NAMES} {_SHARED_OTHER_NAMES}".split()},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{f"nan{name}": name for name in ("mean", "median", "min", "max", "sum")},
    **{name: f"np.{name}" for name in ("power", "square", "clip")},
    "pow": "np.power",
    "ceil": "ceiling",
    "absolute": "abs",
    "fabs": "abs",
    "where": "ifelse",
    "maximum": "pmax",
    "minimum": "pmin",
    "isnan": "is.na",
    "isfinite": "is.finite",
}

_WINDOW_FUNCTIONS = "cumsum cumprod cummax cummin lag lead diff shift rolling roll rollmean embed filter gradient"
_ORDERING_FUNCTIONS = "rank sort rev order argsort flip head tail sample seq_along row_number gl which.max which.min"
_POOLING_FUNCTIONS = "ave duplicated unique ecdf reorder jitter"
NOT_ROWWISE_FUNCTIONS = frozenset(f"{_WINDOW_FUNCTIONS} {_ORDERING_FUNCTIONS} {_POOLING_FUNCTIONS}".split())


def get_registered_name(function: str) -> str:
    """Return the registry key of `function`, which may be qualified, as in `np.log` or `splines::ns`."""
    package, _, name = function.partition("::")
    if name:
        return name if package in _PACKAGES else function
    module, _, name = function.partition(".")
    return _PYTHON_SYNONYMS.get(name, function) if module in _MODULES else function


def depends_on_other_rows(function: str) -> bool:
    return function in NOT_ROWWISE_FUNCTIONS or function.replace("::", ".").rpartition(".")[2] in NOT_ROWWISE_FUNCTIONS
