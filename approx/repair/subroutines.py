"""Functions that no library has, which the emitted source defines for itself.

Each has a mathematical definition, for exact values, and the source of a stable implementation.
The series are truncated at about the precision that the repair needs.
"""

import functools
import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from flint import fmpq

from approx.interpreters.source_code import ARRAY_MODULES, FUNCTIONS, Library, format_number

MAX_LINE_LENGTH = 88
RECURRENCE_SHIFT, STIRLING_THRESHOLD, TAYLOR_RADIUS = 10, 20, Fraction(1, 16)


class Subroutine(NamedTuple):
    """`definition` is a pattern in the parameters. `cost` counts as an addition counts 1."""

    parameters: str
    definition: str
    cost: int
    summary: str
    body: str


_RECURRENCE = """
    # The recurrence moves both arguments to where the asymptotic series converges.
    y = x + step
    u, v = 1 / (x + $shift), 1 / (y + $shift)
    u_squared, v_squared, value, difference = u * u, v * v, 0, 0
    for coefficient in reversed($difference_coefficients):
        difference = difference * v_squared + value
        value = value * u_squared + coefficient
    series = u * v * (0.5 + (u + v) * (value + difference * v_squared))
    terms = sum(1 / (x + i) / (y + i) for i in range(FIRST, $shift))
"""
_STIRLING_SERIES = """
    is_large = x > $threshold
    u = 1 / $clip(x, $threshold, None)
    small = $clip(x, None, $threshold)
    series, square = coefficients[-1], u * u
    for coefficient in reversed($FUNCTION_coefficients[:-1]):
        series = series * square + coefficient
"""
_ZETA_SERIES = """
    point = $as_array
    is_near = abs(step) < $radius * point
    ratio = $select(is_near, -step / point, 0)
    # Near a point below 0 the series is not used, and zeta would take |point| steps.
    series, magnitude = 0, abs(point)
    for n in range($taylor_order, 1, -1):
        series = series * ratio + $zeta(n, magnitude) * point**n DIVISOR
"""
SUBROUTINES = {
    "log_near_one": Subroutine(
        "x, x_minus_one",
        "log(x)",
        22,
        "log(x), given an accurate x - 1.",
        """
    is_near = abs(x - 1) < 0.5
    near = $log1p($select(is_near, x_minus_one, 0))
    return $select(is_near, near, $log(x))""",
    ),
    "log_one_minus_exp": Subroutine(
        "x",
        "log(-expm1(x))",
        30,
        "log(1 - exp(x)) for x < 0.",
        """
    is_near_zero = x > -0.7
    far = $log1p(-$exp($select(is_near_zero, -1, x)))
    return $select(is_near_zero, $log(-$expm1(x)), far)""",
    ),
    "log1p_minus_x": Subroutine(
        "x",
        "log1p(x) - x",
        35,
        "log(1 + x) - x, by its Taylor series near 0.",
        """
    is_near_zero = abs(x) < $radius
    small = $select(is_near_zero, x, 0)
    series = 0
    for n in range($taylor_order, 1, -1):
        series = 1 / n - small * series
    return $select(is_near_zero, -series * small**2, $log1p(x) - x)""",
    ),
    "expm1_minus_x": Subroutine(
        "x",
        "expm1(x) - x",
        35,
        "exp(x) - 1 - x, by its Taylor series near 0.",
        """
    is_near_zero = abs(x) < $radius
    small = $select(is_near_zero, x, 0)
    series = 0
    for n in range($exp_order, 1, -1):
        series = 1 / math.factorial(n) + small * series
    return $select(is_near_zero, series * small**2, $expm1(x) - x)""",
    ),
    "expm1_over_x": Subroutine(
        "x",
        "where(x == 0, 1, expm1(x) / x)",
        18,
        "(exp(x) - 1) / x, which is 1 at 0.",
        """
    is_tiny = abs(x) < 1e-5
    large = $select(is_tiny, 1, x)
    return $select(is_tiny, 1 + x * (0.5 + x / 6), $expm1(large) / large)""",
    ),
    "log1p_over_x": Subroutine(
        "x",
        "where(x == 0, 1, log1p(x) / x)",
        18,
        "log(1 + x) / x, which is 1 at 0.",
        """
    is_tiny = abs(x) < 1e-5
    large = $select(is_tiny, 1, x)
    return $select(is_tiny, 1 - x * (0.5 - x / 3), $log1p(large) / large)""",
    ),
    "divergence_term": Subroutine(
        "p, q",
        "xlogy(p, p / where(p == 0, 1, q)) - p + q",
        50,
        "p * log(p / q) - p + q, by its Taylor series where p is near q.",
        """
    is_near = abs(q - p) < $radius * p
    step = $select(is_near, q - p, 0) / $select(is_near, p, 1)
    series = 0
    for n in range($taylor_order, 1, -1):
        series = 1 / n - step * series
    ratio = $select(p == 0, 1, p) / $select(p == 0, 1, q)
    return $select(is_near, p * series * step**2, p * $log(ratio) + (q - p))""",
    ),
    "sum_other_classes": Subroutine(
        "x, axis",
        "sum(x) - x",
        16,
        "For each class the sum of the others, which is accurate if one dominates.",
        """
    magnitude = abs(x)
    is_dominant = magnitude > 0.75 * magnitude.sum(axis, $keepdims)
    rest = $select(is_dominant, 0, x).sum(axis, $keepdims)
    return $select(is_dominant, rest, x.sum(axis, $keepdims) - x)""",
    ),
    "log_sum_exp_shifted": Subroutine(
        "x, axis",
        "logsumexp(x)",
        18,
        "logsumexp of x, whose maximum is 0, as log1p of the other terms.",
        """
    is_maximum = x == 0
    tie_count = is_maximum.sum(axis, $keepdims, dtype=x.dtype) - 1
    others = $select(is_maximum, x, $exp(x)).sum(axis, $keepdims)
    return $log1p(others + tie_count)""",
    ),
    "log_gamma_remainder": Subroutine(
        "x",
        "gammaln(x) - (x - 0.5) * log(x) + x - log(2 * pi) / 2",
        45,
        "lgamma(x) less Stirling's formula, by its asymptotic series for large x.",
        _STIRLING_SERIES.replace("FUNCTION", "log_gamma")
        + """    stirling = (small - 0.5) * $log(small) - small + math.log(2 * math.pi) / 2
    return $select(is_large, series * u, $gammaln(small) - stirling)""",
    ),
    **{
        name: Subroutine(
            "x",
            f"digamma(x{shift}) - log(x)",
            45,
            f"digamma(x{shift}) - log(x), by its asymptotic series for large x.",
            _STIRLING_SERIES.replace("FUNCTION", "digamma")
            + f"""    direct = $digamma(small{shift}) - $log(small)
    return $select(is_large, u * ({half} - u * series), direct)""",
        )
        for name, shift, half in (
            ("digamma_remainder", "", -0.5),
            ("shifted_digamma_remainder", " + 1", 0.5),
        )
    },
    "digamma_difference": Subroutine(
        "x, step",
        "digamma(x + step) - digamma(x)",
        100,
        "digamma(x + step) - digamma(x), with no subtraction.",
        _RECURRENCE.replace("FIRST, ", "")
        + "    return step * (terms + series) + $log1p(step * u)",
    ),
    "digamma_remainder_difference": Subroutine(
        "x, step",
        "digamma(x + step + 1) - digamma(x + 1) - log1p(step / x)",
        100,
        "The change of digamma(x + 1) - log(x) from x to x + step.",
        _RECURRENCE.replace("FIRST", "1")
        + "    return step * (terms + series) - $log1p($shift * step * v / x)",
    ),
    "log_gamma_tail": Subroutine(
        "point, step",
        "gammaln(point + step) - gammaln(point) - digamma(point) * step",
        50,
        "lgamma(point + step) less its tangent at point, by its Taylor series nearby.",
        _ZETA_SERIES.replace("DIVISOR", "/ n")
        + """    tangent = $gammaln(point) + $digamma(point) * step
    direct = $gammaln(point + step) - tangent
    return $select(is_near, series * ratio**2, direct)""",
    ),
    "digamma_increment": Subroutine(
        "point, step",
        "digamma(point + step) - digamma(point)",
        50,
        "digamma(point + step) - digamma(point), by its Taylor series nearby.",
        _ZETA_SERIES.replace(" DIVISOR", "")
        + """    direct = $digamma(point + step) - $digamma(point)
    return $select(is_near, series * -ratio / point, direct)""",
    ),
}


def _list_coefficients(precision: float, threshold: int, is_log_gamma: bool) -> Sequence[Fraction]:
    """B₂ₙ/2n for digamma, and that over 2n − 1 for lgamma, while a term matters at `threshold`."""
    coefficients: list[Fraction] = []
    for order in range(2, 24, 2):
        coefficient = Fraction(str(fmpq.bernoulli(order))) / order
        if coefficients and abs(coefficient) * 2 * order / threshold ** (order - 1) < precision:
            break
        coefficients.append(coefficient / (order - 1) if is_log_gamma else coefficient)
    return coefficients


@functools.cache
def format_subroutine(name: str, library: Library, precision: float) -> str:
    """The source of a subroutine whose series have a relative error of about `precision`."""
    is_coarse = precision > 1e-9
    shift = RECURRENCE_SHIFT // (2 if is_coarse else 1)
    order = math.ceil(math.log(precision) / math.log(TAYLOR_RADIUS)) + 1
    values = FUNCTIONS[library] | {
        "keepdims": "keepdim=True" if library == "torch" else "keepdims=True",
        "as_array": "torch.as_tensor(point, dtype=step.dtype, device=step.device)"
        if library == "torch"
        else f"{ARRAY_MODULES[library]}.asarray(point, step.dtype)",
        "clip": f"{ARRAY_MODULES[library]}.clip",
        "shift": shift,
        "threshold": STIRLING_THRESHOLD,
        "radius": float(TAYLOR_RADIUS),
        "taylor_order": order,
        "exp_order": min(order, 5 if is_coarse else 9),
    }
    subroutine = SUBROUTINES[name]
    body = subroutine.body
    for key, threshold in (
        ("difference", shift),
        ("digamma", STIRLING_THRESHOLD),
        ("log_gamma", STIRLING_THRESHOLD),
    ):
        if (placeholder := f"${key}_coefficients") in body:
            coefficients = _list_coefficients(precision, threshold, key == "log_gamma")
            body = f"\n{format_list('coefficients', coefficients)}{body}"
            body = body.replace(placeholder, "coefficients")
    body = re.sub(r"\$(\w+)", lambda match: str(values[match[1]]), body)
    return f'def _{name}({subroutine.parameters}):\n    """{subroutine.summary}"""{body}'


def format_list(name: str, numbers: Sequence[Fraction]) -> str:
    """An indented assignment of a list."""
    items = list(map(format_number, numbers))
    if len(line := f"    {name} = [{', '.join(items)}]") <= MAX_LINE_LENGTH:
        return line
    return "\n".join([f"    {name} = [", *(f"        {item}," for item in items), "    ]"])
