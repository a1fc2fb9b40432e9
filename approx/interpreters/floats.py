"""The primitives in float64, with no error bound."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from approx.backends.validation import Floats
from approx.graph.indexing import Indices, enumerate_elements
from approx.graph.nodes import Graph, Node, RealArray
from approx.graph.primitives import ELEMENTWISE_ARITIES
from approx.interpreters.evaluation import interpret

_UNARY_LAYOUT_RULES: dict[str, Callable[[Node, NDArray[Any]], NDArray[Any]]] = {
    "reshape": lambda node, x: x.reshape(node.shape),
    "transpose": lambda node, x: x.transpose(node.attributes["permutation"]),
    "broadcast": lambda node, x: np.broadcast_to(x, node.shape),
    "index": lambda node, x: np.asarray(x[node.attributes["key"]], x.dtype),
}
LAYOUT_RULES: dict[str, Callable[..., NDArray[Any]]] = {
    **_UNARY_LAYOUT_RULES,
    "concatenate": lambda node, *parts: np.concatenate(parts, node.attributes["axis"]),
}
"""They serve arrays of any dtype, and so every interpreter."""

MIN_DIRECT_ARGUMENT = -1000
"""Below 0, SciPy's and Arb's Hurwitz zeta take |x| steps, which no timeout can interrupt."""


def _reflect_if_far(
    function: Callable[..., Floats], order: Floats, x: Floats, exponent: Floats
) -> Floats:
    """F(x) + (−1)ˢ F(1 − x) has period 1, for F(x) = ζ(s, x) and so for polygamma."""
    if not np.any(is_far := x < MIN_DIRECT_ARGUMENT):
        return function(order, x)
    fraction = x - np.floor(x)
    correction = function(order, 1 - fraction) - function(order, abs(1 - x))
    reflected = function(order, fraction) + np.power(-1.0, exponent) * correction
    return np.where(is_far, reflected, function(order, np.where(is_far, 1, x)))


_EXPLICIT_FUNCTIONS: dict[str, Callable[..., Floats]] = {
    "cast": lambda x: x,
    "stop_gradient": lambda x: x,
    "with_gradient_of": lambda x, _: x,
    "select": np.where,
    "multiply_no_nan": lambda weight, x: np.where(weight == 0, 0, weight * x),
    "polygamma": lambda order, x: _reflect_if_far(special.polygamma, order, x, order + 1),
    "zeta": lambda s, x: _reflect_if_far(special.zeta, s, x, s),
}
ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., Floats]] = {
    op: _EXPLICIT_FUNCTIONS.get(op) or getattr(np, op, None) or getattr(special, op)
    for op in ELEMENTWISE_ARITIES
}


def compute_source_indices(node: Node) -> Indices:
    """For a layout operation, each element's flat index in the concatenated flat operands."""
    starts = np.cumsum([0, *(x.size for x in node.inputs)]).tolist()
    numbered = map(enumerate_elements, (x.shape for x in node.inputs), starts, strict=False)
    return LAYOUT_RULES[node.op](node, *numbered)


def to_indices(values: Floats, size: int) -> tuple[Indices, NDArray[np.bool_]]:
    """Integer indices, with 0 for those outside `range(size)`, and which are inside."""
    is_valid = (values >= 0) & (values < size)
    return np.where(is_valid, values, 0).astype(np.int64), is_valid


def _apply_gather(_node: Node, x: Floats, indices: Floats) -> Floats:
    positions, is_valid = to_indices(indices, x.size)
    return np.where(is_valid, x.ravel()[positions], np.nan)


def _apply_scatter(node: Node, x: Floats, indices: Floats, updates: Floats) -> Floats:
    (positions, is_valid), result = to_indices(indices, x.size), x.flatten()
    if node.op == "scatter":
        result[positions] = updates
    else:
        np.add.at(result, positions, updates)
    return result.reshape(x.shape) if is_valid.all() else np.full(x.shape, np.nan)


def _define_reduction(ufunc: np.ufunc) -> Callable[[Node, Floats], Floats]:
    return lambda node, x: ufunc.reduce(
        x, node.attributes["axes"], keepdims=node.attributes["keepdims"]
    )


FLOAT_RULES: dict[str, Callable[..., ArrayLike]] = {
    **dict.fromkeys(ELEMENTWISE_ARITIES, lambda node, *x: ELEMENTWISE_FUNCTIONS[node.op](*x)),
    **LAYOUT_RULES,
    "constant": lambda node: node.attributes["value"],
    "pi": lambda _node: np.pi,
    "reduce_sum": _define_reduction(np.add),
    "reduce_max": _define_reduction(np.maximum),
    "reduce_min": _define_reduction(np.minimum),
    "cumsum": lambda node, x: np.cumsum(x, node.attributes["axis"]),
    "argsort": lambda node, x: np.argsort(x, node.attributes["axis"], kind="stable"),
    "dot": lambda _node, a, b: a @ b,
    "gather": _apply_gather,
    "scatter": _apply_scatter,
    "scatter_add": _apply_scatter,
}


def apply_float_rule(node: Node, *operands: Floats) -> Floats:
    return np.asarray(FLOAT_RULES[node.op](node, *operands), np.float64)


@np.errstate(all="ignore")
def evaluate_floats(graph: Graph, inputs: Sequence[RealArray]) -> list[Floats]:
    """The outputs with every node in float64, and every composite computed by its definition."""
    return interpret(graph, [np.asarray(x, np.float64) for x in inputs], apply_float_rule)
