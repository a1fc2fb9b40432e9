"""The translation table of JAX: a rule for each primitive, and for its special functions.

A rule takes the operands as nodes, and the primitive's parameters as keywords. It returns a node,
a list of nodes, or None for a variant that it does not know.
"""

import functools
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from approx.graph import linear_algebra, primitives, reductions
from approx.graph.composites import clip, trunc
from approx.graph.dtypes import is_float_dtype
from approx.graph.indexing import stack
from approx.graph.nodes import Node, as_node
from approx.graph.primitives import make_pi, select, slice_axis
from approx.tracing.elementwise_rules import ELEMENTWISE_RULES, TranslationRule
from approx.tracing.jax_indexing_rules import INDEXING_RULES

SAME_NAMES = (
    *("add", "mul", "neg", "abs", "sign", "floor", "ceil", "pow", "square", "sqrt", "rsqrt"),
    *("cbrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tan", "asin", "acos"),
    *("atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "lgamma"),
    *("digamma", "polygamma", "zeta", "igamma", "igammac", "lt", "le", "gt", "ge", "eq", "ne"),
    "stop_gradient",
)
OTHER_NAMES = {
    "add_any": "add",
    "sub": "subtract",
    "max": "maximum",
    "min": "minimum",
    "rem": "fmod",
    "logistic": "sigmoid",
    "erf_inv": "erfinv",
    "is_finite": "isfinite",
    "bessel_i0e": "i0e",
    "bessel_i1e": "i1e",
    "regularized_incomplete_beta": "betainc",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")},
}
REDUCTIONS: dict[str, TranslationRule] = {
    "reduce_sum": primitives.reduce_sum,
    "reduce_max": primitives.reduce_max,
    "reduce_min": primitives.reduce_min,
    "reduce_prod": reductions.reduce_prod,
    "reduce_and": reductions.reduce_all,
    "reduce_or": reductions.reduce_any,
    "argmax": reductions.argmax,
    "argmin": reductions.argmin,
}
SCANS: dict[str, Callable[..., Node]] = {
    "cumsum": primitives.cumsum,
    "cumprod": reductions.cumprod,
    "cummax": reductions.cummax,
    "cummin": reductions.cummin,
    "cumlogsumexp": reductions.logcumsumexp,
}
EXPRESSIONS: dict[str, TranslationRule] = {
    **{name: ELEMENTWISE_RULES[name] for name in SAME_NAMES},
    **{name: ELEMENTWISE_RULES[other] for name, other in OTHER_NAMES.items()},
    **dict.fromkeys(("fma", "fmuladd"), lambda a, b, c: a * b + c),
    # The tracer casts each result to its dtype.
    **dict.fromkeys(("convert_element_type", "reduce_precision", "copy", "name"), as_node),
    "div": lambda a, b: a / b if is_float_dtype(a.dtype) else trunc(a / b),
    "clamp": lambda low, x, high: clip(x, low, high),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "sinpi": lambda x: primitives.sin(make_pi() * x),
    "cospi": lambda x: primitives.cos(make_pi() * x),
    "polynomial": lambda x, *terms: functools.reduce(lambda total, a: total * x + a, terms[::-1]),
    "cholesky": linear_algebra.cholesky,
}
"""Their parameters, such as the accuracy or the sharding, do not affect the true value."""


def _call_without_parameters(rule: TranslationRule, *operands: Node, **_: object) -> Node | None:
    return rule(*operands)


def _translate_reduction(
    rule: TranslationRule, x: Node, *, axes: Sequence[int], **_: object
) -> Node | None:
    return rule(x, axes=axes) if axes else x


def _translate_scan(
    rule: Callable[..., Node], x: Node, *, axis: int, reverse: bool, **_: object
) -> Node:
    def apply_direction(node: Node) -> Node:
        return slice_axis(node, axis, slice(None, None, -1)) if reverse else node

    return apply_direction(rule(apply_direction(x), axis=axis - x.ndim))


def select_case(index: Node, *cases: Node) -> Node:
    """`cases[index]`, element by element."""
    if index.dtype == "bool":
        return select(index, cases[-1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = select(index >= number, case, result)
    return result


def _translate_round(x: Node, *, rounding_method: lax.RoundingMethod) -> Node | None:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return ELEMENTWISE_RULES["rint"](x)
    return trunc(x + select(x < 0, -0.5, 0.5))


def _factorize_lu(matrix: Node, **_: object) -> list[Node]:
    factors, pivots = linear_algebra.factorize_lu(matrix)
    return [factors, stack(pivots, -1), linear_algebra.compute_row_order(pivots, matrix.shape)]


PRIMITIVE_RULES: dict[str, Callable[..., Node | list[Node] | None]] = {
    **INDEXING_RULES,
    **{name: partial(_call_without_parameters, rule) for name, rule in EXPRESSIONS.items()},
    **{name: partial(_translate_reduction, rule) for name, rule in REDUCTIONS.items()},
    **{name: partial(_translate_scan, rule) for name, rule in SCANS.items()},
    **dict.fromkeys(
        ("device_put", "optimization_barrier", "sharding_constraint"), lambda *x, **_: list(x)
    ),
    "select_n": select_case,
    "integer_pow": lambda x, y: x**y,
    "round": _translate_round,
    "dot_general": lambda a, b, *, dimension_numbers, **_: linear_algebra.contract_axes(
        a, b, *dimension_numbers
    ),
    "triangular_solve": lambda a, b, *, lower, transpose_a, unit_diagonal, left_side, **_: (
        linear_algebra.solve_triangular_system(
            a, b, not lower, transpose_a, unit_diagonal, left_side
        )
    ),
    "lu": _factorize_lu,
}

ELEMENTWISE_FUNCTIONS: dict[str, tuple[Callable[..., object], int]] = {
    **{
        name: (getattr(special, name), 1)
        for name in ("logit", "ndtr", "log_ndtr", "ndtri", "erfcx", "erfcinv", "gamma", "cosm1")
    },
    **{
        name: (getattr(special, name), 2)
        for name in ("xlogy", "xlog1py", "rel_entr", "betaln", "poch", "zeta")
    },
    "softplus": (jax.nn.softplus, 1),
    "log_sigmoid": (jax.nn.log_sigmoid, 1),
    "logaddexp": (jnp.logaddexp, 2),
    "hypot": (jnp.hypot, 2),
}
"""By the name of its rule, each function that JAX builds from primitives, and its arity.

Those primitives may only approximate it, so the whole call becomes one node.
"""
AXIS_FUNCTIONS: dict[str, Callable[..., object]] = {
    "logsumexp": special.logsumexp,
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
}
"""By the name of its composite. The sum inside each gives its axes."""
