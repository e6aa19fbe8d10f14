"""R's rules for rounding and formatting numbers."""

import math
import sys
from collections.abc import Iterable
from itertools import accumulate

_EPSILON = sys.float_info.epsilon
_RELIABLE_DIGITS = sys.float_info.dig
_MAX_EXPONENT = sys.float_info.max_10_exp
_SQUARES = tuple(accumulate(range(8), lambda power, _: power * power, initial=10.0))  # 10, 1e2, 1e4, ... 1e256


def format_numbers(values: Iterable[float], digits: int = 7, *, nan: str = "NaN") -> list[str]:
    """Return `values` in one notation and width that shows each to `digits` significant digits, as R's `format` does.

    >>> format_numbers([1.5, -10.25, 1 / 3], 3)
    ['  1.500', '-10.250', '  0.333']
    >>> format_numbers([1e-8, 1000, float("nan")], nan="NA")
    ['1e-08', '1e+03', '   NA']
    """
    numbers = [float(value) + 0.0 for value in values]  # adding zero drops the sign of -0.0
    notation, width = _choose_notation([x for x in numbers if math.isfinite(x)], digits)
    cells = [format(x, notation) if math.isfinite(x) else _format_non_finite(x, nan) for x in numbers]
    width = max([width, *map(len, cells)])
    return [cell.rjust(width) for cell in cells]


def format_number(x: float, digits: int = 7) -> str:
    """Return `x` with at most `digits` significant digits, unless its integer part has more.

    >>> format_number(3.14159, 3), format_number(31415.9, 3)
    ('3.14', '31416')
    """
    return format_numbers([x], digits)[0].lstrip()


def as_character(x: float) -> str:
    """Return `x` as R's `as.character` does: 15 significant digits, in the shorter notation.

    >>> [as_character(x) for x in (0.1 + 0.2, 100000, 123456, 0.0001, float("inf"))]
    ['0.3', '1e+05', '123456', '1e-04', 'Inf']
    """
    return format_number(x, _RELIABLE_DIGITS)


def format_level_label(x: float) -> str:
    """Return `x` as a factor level's label. It matches R's, except that a long integer keeps every digit.

    >>> [format_level_label(x) for x in (100000, 1e15 + 1, 10**18 + 1, 1e30)]
    ['1e+05', '1000000000000001', '1000000000000000001', '1e+30']
    """
    if x % 1 == 0 and x % 10_000 and abs(x) < 2**64:  # too few zeros for an exponent to be shorter
        return str(int(x))
    is_long_integer = abs(x) >= 10**_RELIABLE_DIGITS and (isinstance(x, int) or (abs(x) < 2**64 and x.is_integer()))
    return str(int(x)) if is_long_integer else as_character(x)


def format_general(x: float, digits: int) -> str:
    """Return `x` in C's `%g` notation, padded as by R's `formatC`.

    >>> format_general(414.045, 4), format_general(123456, 4)
    ('  414', '1.235e+05')
    """
    return (f"{x:.{digits}g}" if math.isfinite(x) else _format_non_finite(x, "NaN")).rjust(digits + 1)


def format_pvalues(values: Iterable[float], digits: int = 5, *, nan: str = "NA") -> list[str]:
    """Return formatted p-values, with those below machine epsilon as an upper bound, as R's `format.pval` does.

    >>> format_pvalues([0.1, 0.0001, 1e-27])
    ['1e-01', '1e-04', '<2e-16']
    >>> format_pvalues([0], 4)
    ['< 2.2e-16']
    """
    p_values = [float(value) for value in values]
    texts: dict[float, str] = {}
    # Small p-values are formatted separately, so that they do not force scientific notation on the others.
    threshold = 1e-4 if digits > 1 else 1e-3
    for low, high in ((_EPSILON, threshold), (threshold, math.inf)):
        group = [p for p in p_values if low <= p < high]
        texts.update(zip(group, format_numbers(group, digits), strict=True))
    bound = _format_pvalue_bound(digits, max(map(len, texts.values()), default=0))
    return [nan if math.isnan(p) else texts.get(p, bound) for p in p_values]


def round_significant(x: float, digits: int = 6) -> float:
    """Return `x` rounded to `digits` significant digits, as R's `signif` does.

    >>> round_significant(123456.7, 2)
    120000.0
    """
    if x == 0 or not math.isfinite(x):
        return float(x)
    decimals = max(digits, 1) - 1 - _compute_decimal_exponent(x)
    if abs(decimals) > _MAX_EXPONENT:
        return round(float(x), decimals)
    # Scaling first, as R does, treats 0.15 as a tie although the double is slightly less.
    scale = _compute_power_of_ten(abs(decimals))
    return round(x * scale) / scale if decimals >= 0 else round(x / scale) * scale


def round_decimals(x: float, decimals: int) -> float:
    """Return `x` rounded as by R's `round`: to the nearer candidate double, and to the even digit in a tie.

    >>> round_decimals(0.125, 2), round_decimals(2.567, 1)
    (0.12, 2.6)
    """
    x = float(x)
    if x == 0 or not math.isfinite(x) or decimals + _compute_decimal_exponent(x) >= _RELIABLE_DIGITS:
        return x
    if abs(decimals) > _MAX_EXPONENT:
        return round(x, decimals)
    magnitude, scale = abs(x), _compute_power_of_ten(decimals)
    below, above = math.floor(magnitude * scale), math.ceil(magnitude * scale)
    nearest = min(below, above, key=lambda integer: (abs(integer / scale - magnitude), integer % 2))
    return math.copysign(nearest / scale, x)


def round_to_largest(values: Iterable[float], digits: int = 7) -> list[float]:
    """Return `values` rounded to about `digits` digits of the largest, as R's `zapsmall` does.

    >>> round_to_largest([1.0, 1e-20])
    [1.0, 0.0]
    """
    numbers = [float(value) for value in values]
    largest = max((abs(x) for x in numbers if not math.isnan(x)), default=0.0)
    decimals = math.floor(max(0.0, digits - math.log10(largest)) + 0.5) if largest > 0 else digits
    return [round_decimals(x, decimals) for x in numbers]


def round_to_smallest(values: Iterable[float], digits: int) -> list[float]:
    """Return `values` rounded to the decimals (at least 1) that give the smallest non-zero value `digits` digits.

    >>> round_to_smallest([123.45678, 0.12345678], 3)
    [123.457, 0.123]
    """
    numbers = [float(value) for value in values]
    smallest = min((abs(x) for x in numbers if x != 0 and math.isfinite(x)), default=1.0)
    decimals = max(1, digits - 1 - _compute_decimal_exponent(smallest))
    return [round_decimals(x, decimals) for x in numbers]


def _compute_power_of_ten(exponent: int) -> float:
    """Return 10^`exponent` by repeated squaring, which matches R's last bit beyond 1e22 and so its tie-breaking."""
    power = math.prod(_SQUARES[bit] for bit in range(len(_SQUARES)) if abs(exponent) >> bit & 1)
    return 1 / power if exponent < 0 else power


def _compute_decimal_exponent(x: float) -> int:
    return math.floor(math.log10(abs(x)))


def _format_non_finite(x: float, nan: str) -> str:
    return nan if math.isnan(x) else "Inf" if x > 0 else "-Inf"


def _measure_scientific(x: float, digits: int) -> tuple[int, int]:
    """Return the exponent of `x` rounded to `digits` digits, and its digit count without trailing zeros."""
    mantissa, exponent = f"{abs(x):.{digits - 1}e}".split("e")
    return int(exponent), max(1, len(mantissa.replace(".", "").rstrip("0")))


def _measure_integer_width(x: float, digits: int) -> int:
    """Return the width that R reserves before the decimal point, allowing for rounding up to a power of ten."""
    exponent, _ = _measure_scientific(x, digits)
    return (x < 0) + len(f"{abs(x):.{max(0, digits - max(exponent, 0))}f}".partition(".")[0])


def _choose_notation(finite: list[float], digits: int) -> tuple[str, int]:
    """Return the format specification and width for all of `finite`: fixed, unless scientific is narrower."""
    if not finite:
        return "", 0
    exponents, digit_counts = zip(*(_measure_scientific(x, digits) for x in finite), strict=True)
    decimals = max(0, *(count - exponent - 1 for exponent, count in zip(exponents, digit_counts, strict=True)))
    fixed, mantissa_decimals = f".{decimals}f", max(digit_counts) - 1
    fixed_width = max(_measure_integer_width(x, digits) for x in (min(finite), max(finite))) + (decimals > 0) + decimals
    exponent_width = len("e+100" if max(map(abs, exponents)) >= 100 else "e+10")
    scientific_width = (min(finite) < 0) + 1 + (mantissa_decimals > 0) + mantissa_decimals + exponent_width
    return (fixed, fixed_width) if fixed_width <= scientific_width else (f".{mantissa_decimals}e", scientific_width)


def _format_pvalue_bound(digits: int, width: int) -> str:
    """Return the text for a p-value below epsilon, shortened to the `width` of the others (0 if there are none)."""
    digits = max(1, digits - 2)
    if width:
        digits = max(1, width - 7) if digits + 6 > width else digits
    is_compact = digits == 1 and width <= 6
    return ("<" if is_compact else "< ") + format_number(_EPSILON, digits)
