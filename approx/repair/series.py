"""Series of a term in one variable, at 0, at 1 or at infinity, with a fitted threshold."""

import decimal
import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from approx.backends.conversion import copy_to_host
from approx.backends.validation import Floats
from approx.repair.evaluation import unfold_term
from approx.repair.objective import EVALUATION_ERRORS, Objective
from approx.repair.patterns import PI, instantiate_pattern, parse_pattern
from approx.repair.terms import (
    Term,
    as_term,
    evaluate_constant,
    intern_term,
    list_subterms,
    make_term,
    replace_subterms,
)

LENGTH, DIGITS, NEGLIGIBLE = 44, 70, Decimal("1e-40")
MAX_TERM_COUNT, MAX_INLINE_TERM_COUNT = 16, 3
DEFINITIONS = {
    "expm1": "exp(a) - 1",
    "exp2": "exp(log(2) * a)",
    "log1p": "log(1 + a)",
    "tan": "sin(a) / cos(a)",
    "sinh": "(exp(a) - exp(-a)) / 2",
    "cosh": "(exp(a) + exp(-a)) / 2",
    "tanh": "sinh(a) / cosh(a)",
    "sigmoid": "1 / (1 + exp(-a))",
    "softplus": "log(1 + exp(a))",
    "log_sigmoid": "-softplus(-a)",
    "sqrt": "a ** 0.5",
    "cbrt": "a ** (1 / 3)",
    "hypot": "sqrt(a ** 2 + b ** 2)",
    "erfc": "1 - erf(a)",
    "ndtr": "erfc(-a / sqrt(2)) / 2",
}
DERIVATIVES = {
    "log": "1 / a",
    "arctan": "1 / (1 + a ** 2)",
    "arctanh": "1 / (1 - a ** 2)",
    "arcsin": "1 / sqrt(1 - a ** 2)",
    "arccos": "-1 / sqrt(1 - a ** 2)",
    "arcsinh": "1 / sqrt(1 + a ** 2)",
    "erf": "2 / sqrt(pi) * exp(-(a ** 2))",
}
VARIABLE = intern_term("parameter", (), "variable", (2,))
GRID = np.geomspace(1e-9, 2, 600)
THRESHOLDS = [Fraction(digit, 10**power) for power in range(8, -1, -1) for digit in (1, 2, 3, 5)]


class NoSeriesError(ValueError):
    """The term has no series in powers of the variable."""


class PuiseuxSeries(NamedTuple):
    """t to the power `valuation`, times the sum of `coefficients[n]` tⁿ, for small positive t."""

    valuation: Fraction
    coefficients: list[Decimal]

    def list_from(self, start: Fraction | int) -> list[Decimal]:
        """The coefficients from the power `start`."""
        if (gap := self.valuation - start) < 0 or gap.denominator != 1:
            raise NoSeriesError(f"a series has valuation {self.valuation}; expected {start} + n")
        return [Decimal(0)] * int(gap) + self.coefficients

    def find_radius(self, tolerance: float) -> float:
        """Within it, the last known terms are below `tolerance` times the first."""
        first, count = self.coefficients[0], len(self.coefficients)
        tail = [(n, x) for n, x in enumerate(self.coefficients) if x and n >= max(count - 8, 1)]
        ratios = ((Decimal(tolerance) * abs(first / x)) ** (1 / Decimal(n)) for n, x in tail)
        return float(min(ratios, default=math.inf))


def _to_decimal(value: Fraction | None) -> Decimal:
    if value is None:
        raise NoSeriesError("a coefficient has no value; expected a finite number")
    return Decimal(value.numerator) / value.denominator


def _make_series(valuation: Fraction | int, coefficients: list[Decimal]) -> PuiseuxSeries:
    start = next((n for n, x in enumerate(coefficients) if x), None)
    if start is None or len(coefficients) - start < LENGTH // 2:
        raise NoSeriesError(f"cancellation leaves too few terms; expected {LENGTH // 2} or more")
    return PuiseuxSeries(Fraction(valuation + start), coefficients[start : start + LENGTH])


def _sum_coefficients(terms: list[Decimal]) -> Decimal:
    total = sum(terms, Decimal(0))
    return total if abs(total) > NEGLIGIBLE * max(map(abs, terms), default=0) else Decimal(0)


def _add_series(a: PuiseuxSeries, b: PuiseuxSeries) -> PuiseuxSeries:
    start = min(a.valuation, b.valuation)
    pairs = zip(a.list_from(start), b.list_from(start), strict=False)
    return _make_series(start, [_sum_coefficients([x, y]) for x, y in pairs])


def _multiply_series(a: PuiseuxSeries, b: PuiseuxSeries) -> PuiseuxSeries:
    x, y = a.coefficients, b.coefficients
    products = [
        _sum_coefficients([x[k] * y[n - k] for k in range(n + 1)])
        for n in range(min(len(x), len(y)))
    ]
    return _make_series(a.valuation + b.valuation, products)


def _raise_to_power(base: PuiseuxSeries, exponent: Fraction) -> PuiseuxSeries:
    """Miller's recurrence."""
    x, power = base.coefficients, _to_decimal(exponent)
    if x[0] < 0 and exponent.denominator != 1:
        raise NoSeriesError(f"exponent must be an integer for a negative base; got {exponent}")
    y = [x[0] ** power]
    for n in range(1, len(x)):
        y.append(
            _sum_coefficients([(power * k - n + k) * x[k] * y[n - k] for k in range(1, n + 1)])
            / n
            / x[0]
        )
    return _make_series(base.valuation * exponent, y)


def _solve_exponential(op: str, argument: PuiseuxSeries) -> PuiseuxSeries:
    """exp′ = exp, sin′ = cos and cos′ = −sin, coefficient by coefficient."""
    x = argument.list_from(0)
    other_op = {"exp": "exp", "sin": "cos", "cos": "sin"}[op]
    y = {name: [_to_decimal(evaluate_constant(name, Fraction(x[0])))] for name in (op, other_op)}
    for n in range(1, len(x)):
        for name, derivative in {op: other_op, other_op: op}.items():
            total = (
                _sum_coefficients([k * x[k] * y[derivative][n - k] for k in range(1, n + 1)]) / n
            )
            y[name].append(-total if name == "cos" else total)
    return _make_series(0, y[op])


class SeriesExpander:
    """The series of terms, given that of `VARIABLE`."""

    def __init__(self, variable: PuiseuxSeries) -> None:
        self.known = {VARIABLE: variable}

    def expand(self, term: Term) -> PuiseuxSeries:
        if term not in self.known:
            self.known[term] = self._compute_series(term)
        return self.known[term]

    def _expand_pattern(self, pattern: str, term: Term) -> PuiseuxSeries:
        bindings = dict(zip("ab", term.inputs, strict=False))
        return self.expand(instantiate_pattern(parse_pattern(pattern), bindings))

    def _compute_series(self, term: Term) -> PuiseuxSeries:
        op, inputs = term.op, term.inputs
        if (unfolded := unfold_term(term)) is not term:
            return self.expand(unfolded)
        if op in DEFINITIONS:
            return self._expand_pattern(DEFINITIONS[op], term)
        operands = list(map(self.expand, inputs))
        match op:
            case "constant":
                return _make_series(0, [_to_decimal(term.number)] + [Decimal(0)] * LENGTH)
            case "negative":
                return PuiseuxSeries(operands[0].valuation, [-x for x in operands[0].coefficients])
            case "add":
                return _add_series(*operands)
            case "subtract":
                return _add_series(operands[0], self.expand(-inputs[1]))
            case "multiply":
                return _multiply_series(*operands)
            case "divide":
                return _multiply_series(operands[0], _raise_to_power(operands[1], Fraction(-1)))
            case "power" if inputs[1].number is not None:
                return _raise_to_power(operands[0], inputs[1].number)
            case "power":
                return self._expand_pattern("exp(b * log(a))", term)
            case "exp" | "sin" | "cos":
                return _solve_exponential(op, operands[0])
            case "arctan" if operands[0].valuation < 0:
                quarter_turn = PI / 2 if operands[0].coefficients[0] > 0 else -PI / 2
                return self.expand(quarter_turn - make_term(op, 1 / inputs[0]))
        if op not in DERIVATIVES:
            raise NoSeriesError(f"op must be one that has a series; got {op}")
        x = operands[0].list_from(0)
        inner = _make_series(0, [n * coefficient for n, coefficient in enumerate(x)][1:])
        derivative = _multiply_series(self._expand_pattern(DERIVATIVES[op], term), inner).list_from(
            0
        )
        constant = _to_decimal(evaluate_constant(op, Fraction(x[0])))
        return _make_series(
            0, [constant, *(coefficient / (n + 1) for n, coefficient in enumerate(derivative))]
        )


class SeriesExpansion(NamedTuple):
    """`series` in powers of t, which is the offset from `point`, or 1/x if that is infinite.

    `signs` are those of t for which it holds, and within `radius` every subterm's series converges.
    """

    series: PuiseuxSeries
    point: float
    signs: tuple[int, ...]
    radius: float


def expand_series(function: Term, point: float) -> SeriesExpansion:
    """Of a term in `VARIABLE`. Raises `NoSeriesError`."""

    def expand_side(sign: int) -> tuple[PuiseuxSeries, float]:
        leading = [Decimal(sign)] if math.isinf(point) else [Decimal(point), Decimal(sign)]
        variable = _make_series(-math.isinf(point), leading + [Decimal(0)] * LENGTH)
        expander = SeriesExpander(variable)
        result = expander.expand(function)
        radius = min(x.find_radius(1e-12) for x in expander.known.values())
        return result, min(radius, result.find_radius(1e-18))

    with decimal.localcontext(prec=DIGITS):
        series, radius = expand_side(1)
        try:
            mirror, mirror_radius = expand_side(-1)
        except NoSeriesError:
            return SeriesExpansion(series, point, (1,), radius)
        pairs = enumerate(zip(series.coefficients, mirror.coefficients, strict=False))
        is_two_sided = series.valuation.denominator == 1 and not any(
            _sum_coefficients([x, y if (n + series.valuation) % 2 else -y]) for n, (x, y) in pairs
        )
    if is_two_sided:
        return SeriesExpansion(series, point, (1, -1), min(radius, mirror_radius))
    return SeriesExpansion(series, point, (1,), radius)


@np.errstate(all="ignore")
def _find_onset(function: Term, expansion: SeriesExpansion, objective: Objective) -> float:
    """The largest |t| at which the term itself, in floating point, is not accurate enough."""
    (valuation, coefficients), point = expansion.series, expansion.point
    steps = np.outer(expansion.signs, GRID[expansion.radius > GRID]).ravel()
    x = objective.working_container.round_values(1 / steps if math.isinf(point) else point + steps)
    steps = 1 / x if math.isinf(point) else x - point
    expected = steps ** float(valuation) * np.polyval(np.array(coefficients[::-1], float), steps)
    actual: Floats = copy_to_host(
        objective.make_evaluator({"variable": x}, False).evaluate(function)
    )
    is_accurate = abs(actual - expected) <= objective.rtol / 6 * abs(expected)
    return float(abs(steps[~is_accurate]).max(initial=0))


def _truncate_series(
    expansion: SeriesExpansion, step: Term, threshold: Fraction, objective: Objective
) -> Term:
    valuation, coefficients = expansion.series
    sizes = [
        float(abs(x / coefficients[0])) * float(threshold) ** n for n, x in enumerate(coefficients)
    ]
    # A constant term has no derivative, so the next one sets the scale of the gradient.
    scale = next((x for x in sizes[1:] if x), 1) if objective.has_gradient and not valuation else 1
    count = 1 + max(n for n, size in enumerate(sizes) if size > objective.precision * min(scale, 1))
    stride = 1 if any(coefficients[1::2]) else 2
    kept = [_to_short_fraction(x) for x in coefficients[:count:stride]]
    if len(kept) > MAX_TERM_COUNT:
        raise NoSeriesError(
            f"the series needs {len(kept)} terms; expected at most {MAX_TERM_COUNT}"
        )
    polynomial = make_term("polynomial", step**stride, attribute=tuple(kept))
    if len(kept) <= MAX_INLINE_TERM_COUNT:
        polynomial = unfold_term(polynomial)
    if valuation < 0:
        return polynomial / step**-valuation
    return step**valuation * polynomial if valuation else polynomial


def _to_short_fraction(value: Decimal) -> Fraction:
    short = Fraction(value).limit_denominator(10**6)
    return short if float(short) == float(value) else Fraction(value)


def _list_variables(root: Term) -> list[Term]:
    """The subterms of which `root` is a function alone."""
    variables = []
    for candidate in (x for x in list_subterms(root)[:-1] if x.is_array):
        rest = list_subterms(root, lambda x: x is not candidate)  # noqa: B023 - called at once
        if all(x is candidate or x.is_elementwise for x in rest):
            variables.append(candidate)
    return variables


def propose_series(root: Term, objective: Objective) -> Iterator[tuple[Term, Term, str]]:
    """A condition, a series that replaces `root` where that holds, and a comment."""
    variables = _list_variables(root)
    for variable in dict.fromkeys(variables[:1] + variables[1:][-2:]):
        function = replace_subterms(root, {variable: VARIABLE})
        for point in (0, 1, math.inf):
            try:
                expansion = expand_series(function, point)
                onset = _find_onset(function, expansion, objective)
                if onset or point == 0 or objective.has_gradient:
                    yield from _propose_thresholds(expansion, variable, onset, objective)
            except EVALUATION_ERRORS:
                continue


def _propose_thresholds(
    expansion: SeriesExpansion, variable: Term, onset: float, objective: Objective
) -> Iterator[tuple[Term, Term, str]]:
    is_infinite = math.isinf(expansion.point)
    step = 1 / variable if is_infinite else variable - expansion.point
    argument = variable if is_infinite else step
    distance = abs(argument) if len(expansion.signs) == 2 else argument
    # A gradient needs a wider interval than the value does.
    for min_threshold in (1.2 * onset, 10 * onset, *[0.01, 0.1] * objective.has_gradient):
        admissible = [x for x in THRESHOLDS if x <= expansion.radius]
        threshold = next((x for x in admissible if x >= min_threshold), None)
        if not (threshold := threshold or max(admissible, default=None)):
            return
        if is_infinite:
            condition = make_term("less", as_term(1 / threshold), distance)
        else:
            condition = make_term("less", abs(step), threshold)
            if len(expansion.signs) == 1:
                condition = make_term("logical_and", condition, make_term("less_equal", 0, step))
        where = "for large arguments" if is_infinite else f"near {expansion.point:g}"
        comment = f"The formula cancels {where}, so its series is used there."
        yield condition, _truncate_series(expansion, step, threshold, objective), comment
