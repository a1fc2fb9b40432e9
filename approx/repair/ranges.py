"""Interval bounds on terms over the input domain, for the signs that rules and guards need."""

import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np
from scipy import special

from approx.repair.terms import ARITHMETIC, CONDITION_OPS, Term

type ValueRange = tuple[float, float]

REAL_LINE, UNIT, FALSE, TRUE = (-math.inf, math.inf), (0.0, 1.0), (0.0, 0.0), (1.0, 1.0)
MAX_LENGTH = 1e9
INCREASING_FUNCTIONS: dict[str, Callable[..., float]] = {
    **{op: getattr(np, op) for op in ("exp", "exp2", "expm1", "tanh", "sinh", "arctan")},
    **{op: getattr(np, op) for op in ("log", "log1p", "sqrt", "cbrt", "floor", "ceil", "rint")},
    **{op: getattr(np, op) for op in ("add", "maximum", "minimum", "logaddexp")},
    **{op: getattr(special, op) for op in ("erf", "ndtr", "softplus")},
    **dict.fromkeys(("logical_and", "reduce_all", "reduce_any"), lambda *x: min(x)),
    **dict.fromkeys(("cast", "stop_gradient", "hold", "index", "transpose", "sort"), float),
    **dict.fromkeys(("mean", "reduce_max", "reduce_min"), float),
    "logical_or": max,
    "sigmoid": special.expit,
}
FIXED_RANGES: dict[str, ValueRange] = {
    **dict.fromkeys(("sin", "cos"), (-1, 1)),
    **dict.fromkeys(("sqrt", "hypot", "cosh", "erfc", "i0"), (0, math.inf)),
    **dict.fromkeys(("softmax", *CONDITION_OPS), UNIT),
    # NaN is not in any domain.
    "isnan": FALSE,
    "size": (1, MAX_LENGTH),
}


class Ranges:
    """Bounds for any term, from those of the parameters by name. They ignore rounding."""

    def __init__(self, parameters: Mapping[str, ValueRange], masks: frozenset[str]) -> None:
        self.parameters, self.masks = parameters, masks
        self.intervals: dict[Term, ValueRange] = {}

    def is_non_negative(self, term: Term) -> bool:
        return self.get_interval(term)[0] >= 0

    def is_positive(self, term: Term) -> bool:
        return self.get_interval(term)[0] > 0

    def is_mask(self, term: Term) -> bool:
        if term.op in ("cast", "index"):
            return self.is_mask(term.inputs[0])
        return term.op in CONDITION_OPS or (term.op == "parameter" and term.attribute in self.masks)

    def get_interval(self, term: Term) -> ValueRange:
        if term not in self.intervals:
            with np.errstate(all="ignore"):
                low, high = self._compute_interval(term)
            is_known = low <= high
            self.intervals[term] = (low, high) if is_known else FIXED_RANGES.get(term.op, REAL_LINE)
        return self.intervals[term]

    def _compute_interval(self, term: Term) -> ValueRange:
        op, operands = term.op, list(map(self.get_interval, term.inputs))
        if op in INCREASING_FUNCTIONS:
            low, high = itertools.starmap(INCREASING_FUNCTIONS[op], zip(*operands, strict=True))
            return low, high
        match op, operands:
            case "parameter", _:
                return self.parameters[term.attribute]
            case (("constant" | "array"), _):
                values = np.array(term.attribute, float)
                return values.min(), values.max()
            case "negative", [(low, high)]:
                return -high, -low
            case "logical_not", [(low, high)]:
                return 1 - high, 1 - low
            case "absolute", [(low, high)]:
                return max(low, -high, 0), max(-low, high)
            case (("reduce_sum" | "cumsum" | "sum_other_classes"), [(low, high)]):
                return min(low, low * MAX_LENGTH), max(high, high * MAX_LENGTH)
            case (("reduce_prod" | "gamma"), [(low, _)]) if low >= 0:
                return 0, math.inf
            case "take_along_axis", [interval, _]:
                return interval
            case ("select", [_, *parts]) | ("concatenate", parts):
                return min(x[0] for x in parts), max(x[1] for x in parts)
            case "divide", [(low, _), (0, _)] if low >= 0:
                return 0, math.inf
            case "divide", [_, (low, high)] if low <= 0 <= high:
                return REAL_LINE
            case (("subtract" | "multiply" | "divide"), [a, b]):
                corners = ARITHMETIC[op](np.array(a, float)[:, None], np.array(b, float))
                corners = corners[~np.isnan(corners)] if op != "subtract" else corners
                return (corners.min(), corners.max()) if corners.size else REAL_LINE
            case "power", [a, b] if a[0] >= 0 or (b[0] == b[1] and b[0] % 2 == 0):
                magnitudes = self.get_interval(abs(term.inputs[0]))
                corners = np.array(magnitudes, float)[:, None] ** np.array(b)
                return corners.min(), corners.max()
            case "less", [a, b]:
                return float(a[1] < b[0]), float(a[0] < b[1])
            case "less_equal", [a, b]:
                return float(a[1] <= b[0]), float(a[0] <= b[1])
            case (("equal" | "not_equal"), [a, b]):
                if term.inputs[0] is term.inputs[1] or len({*a, *b}) == 1:
                    return TRUE if op == "equal" else FALSE
                if a[1] < b[0] or b[1] < a[0]:
                    return FALSE if op == "equal" else TRUE
            case (("isfinite" | "isinf"), [(low, high)]) if math.isfinite(high - low):
                return TRUE if op == "isfinite" else FALSE
        return FIXED_RANGES.get(op, REAL_LINE)
