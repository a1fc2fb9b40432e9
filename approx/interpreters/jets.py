"""The primitives on jets: truncated power series in t, for the input x + t·v.

A jet has the shape (order + 1, *node shape, direction count). A smooth primitive needs only its
derivative, which `PARTIALS` has, since φ(u)′ = φ′(u)·u′ gives each coefficient from earlier ones.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from approx.backends.validation import Floats
from approx.graph.dtypes import BOOLEAN_OPS
from approx.graph.indexing import number_operands
from approx.graph.nodes import Graph, Node, RealArray, TraceError, as_node, make_parameter
from approx.graph.primitives import ELEMENTWISE_ARITIES, LAYOUT_OPS, get_reduced_shape
from approx.interpreters.derivatives import PARTIALS
from approx.interpreters.evaluation import interpret
from approx.interpreters.floats import (
    ELEMENTWISE_FUNCTIONS,
    apply_float_rule,
    compute_source_indices,
)

LINEAR_OPS = frozenset(
    {*LAYOUT_OPS, "add", "subtract", "negative", "cast", "stop_gradient", "with_gradient_of"}
    | {"reduce_sum", "cumsum", "gather", "scatter", "scatter_add"}
)


def multiply_jets(a: Floats, b: Floats, product: Callable[..., Floats] = np.multiply) -> Floats:
    return np.stack([sum(product(a[j], b[n - j]) for j in range(n + 1)) for n in range(len(a))])


def divide_jets(a: Floats, b: Floats) -> Floats:
    quotient: list[Floats] = []
    for n in range(len(a)):
        quotient.append((a[n] - sum(quotient[j] * b[n - j] for j in range(n))) / b[0])
    return np.stack(np.broadcast_arrays(*quotient))


def _make_constant_jet(values: RealArray, length: int) -> Floats:
    jet = np.zeros((length, *np.shape(values), 1))
    jet[0, ..., 0] = values
    return jet


def _align_axes(jet: Floats, ndim: int) -> Floats:
    return jet[:, *[None] * (ndim + 2 - jet.ndim)]


def _broadcast_directions(jets: Sequence[Floats]) -> list[Floats]:
    direction_count = max(jet.shape[-1] for jet in jets)
    return [np.broadcast_to(jet, (*jet.shape[:-1], direction_count)) for jet in jets]


def _flatten_jet(jet: Floats) -> Floats:
    return jet.reshape(len(jet), -1, jet.shape[-1])


@functools.cache
def _build_partial_graph(op: str, index: int) -> Graph | None:
    """From a scalar result and operands to a partial derivative."""
    parameters = [make_parameter("x", (), "float64") for _ in range(ELEMENTWISE_ARITIES[op] + 1)]
    partial = PARTIALS[op][index]
    return None if partial is None else Graph(tuple(parameters), (as_node(partial(*parameters)),))


def _compose_series(op: str, operands: Sequence[Floats]) -> Floats:
    """For aligned jets. The derivative is a graph too, which is run on jets one term shorter."""
    value = ELEMENTWISE_FUNCTIONS[op](*(x[:1, ..., :1] for x in operands))
    length, varying = len(operands[0]), [n for n, x in enumerate(operands) if x[1:].any()]
    if not varying:
        return np.concatenate([value, np.zeros((length - 1, *value.shape[1:]))])
    truncated = [x[:-1] for x in operands]
    orders = np.arange(1, length).reshape(-1, *[1] * (value.ndim - 1))
    derivative = np.zeros(())
    for index in varying:
        if (graph := _build_partial_graph(op, index)) is None:
            raise NotImplementedError
        is_result_used = any(node is graph.parameters[0] for node, _, _ in graph.schedule)
        result = _compose_series(op, truncated) if is_result_used else truncated[0]
        (partial,) = interpret(
            graph,
            [result, *truncated],
            lambda node, *jets: (
                _apply_elementwise(node.op, jets)
                if jets
                else _align_axes(_apply_rule(length - 1, node), value.ndim - 2)
            ),
        )
        derivative = derivative + multiply_jets(partial, operands[index][1:] * orders)
    return np.concatenate([np.broadcast_to(value, derivative[:1].shape), derivative / orders])


def _apply_step_function(op: str, *jets: Floats) -> Floats:
    return _make_constant_jet(
        ELEMENTWISE_FUNCTIONS[op](*(x[0, ..., 0] for x in jets)), len(jets[0])
    )


ELEMENTWISE_JET_RULES: dict[str, Callable[..., Floats]] = {
    **{op: functools.partial(_apply_step_function, op) for op in (*BOOLEAN_OPS, "floor")},
    **{op: ELEMENTWISE_FUNCTIONS[op] for op in LINEAR_OPS & ELEMENTWISE_FUNCTIONS.keys()},
    "multiply": multiply_jets,
    "divide": divide_jets,
    "multiply_no_nan": lambda weight, x: np.where(weight.any(0), multiply_jets(weight, x), 0),
    "absolute": lambda x: x * np.sign(x[0]),
    "maximum": lambda a, b: np.where(a[0] >= b[0], a, b),
    "minimum": lambda a, b: np.where(a[0] <= b[0], a, b),
    "select": lambda condition, a, b: np.where(condition[0], a, b),
}


def _apply_elementwise(op: str, jets: Sequence[Floats]) -> Floats:
    rule = ELEMENTWISE_JET_RULES.get(op)
    return rule(*jets) if rule else _compose_series(op, jets)


def _apply_layout(node: Node, *jets: Floats) -> Floats:
    flat = np.concatenate([_flatten_jet(jet) for jet in _broadcast_directions(jets)], 1)
    return flat[:, compute_source_indices(node)]


def _reduce_sum(node: Node, x: Floats) -> Floats:
    axes = tuple(axis - 1 for axis in node.attributes["axes"])
    return x.sum(axes, keepdims=node.attributes["keepdims"])


def _reduce_extremum(node: Node, x: Floats) -> Floats:
    values = x[0, ..., 0]
    kept_shape = get_reduced_shape(node.inputs[0], node.attributes["axes"], keepdims=True)
    is_selected = (values == apply_float_rule(node, values).reshape(kept_shape))[None, ..., None]
    return _reduce_sum(node, np.where(is_selected, x, 0)) / _reduce_sum(node, is_selected)


def _apply_scatter(node: Node, x: Floats, indices: Floats, updates: Floats) -> Floats:
    x, updates = _broadcast_directions([x, updates])
    result, key = _flatten_jet(x).copy(), (slice(None), indices[0, ..., 0].astype(np.int64))
    if node.op == "scatter":
        result[key] = updates
    else:
        np.add.at(result, key, updates)  # type: ignore[arg-type]
    return result.reshape(x.shape)


JET_RULES: dict[str, Callable[..., Floats]] = {
    **dict.fromkeys(
        ELEMENTWISE_ARITIES,
        lambda node, *jets: _apply_elementwise(node.op, [_align_axes(x, node.ndim) for x in jets]),
    ),
    **dict.fromkeys(LAYOUT_OPS, _apply_layout),
    **dict.fromkeys(("reduce_max", "reduce_min"), _reduce_extremum),
    **dict.fromkeys(("scatter", "scatter_add"), _apply_scatter),
    **dict.fromkeys(("constant", "pi"), apply_float_rule),
    "reduce_sum": _reduce_sum,
    "cumsum": lambda node, x: x.cumsum(node.attributes["axis"] - 1),
    "argsort": lambda node, x: _make_constant_jet(apply_float_rule(node, x[0, ..., 0]), len(x)),
    "gather": lambda node, x, indices: _flatten_jet(x)[:, indices[0, ..., 0].astype(np.int64)],
    "dot": lambda node, a, b: multiply_jets(
        a, b, functools.partial(np.einsum, "...ijd,...jkd->...ikd")
    ),
}


def _apply_rule(length: int, node: Node, *jets: Floats) -> Floats:
    try:
        result = JET_RULES[node.op](node, *jets)
    except NotImplementedError:
        location = node.source_location
        problem = (
            f"{location.operation} cannot be expanded; expected only its last argument to vary"
        )
        raise TraceError(problem, location) from None
    return result if jets else _make_constant_jet(result, length)


@np.errstate(all="ignore")
def evaluate_jets(
    graph: Graph, inputs: Sequence[RealArray], directions: Sequence[Floats], order: int
) -> list[Floats]:
    """The Taylor coefficients of each output up to `order`, along each direction.

    Each of `directions` has the shape of its input and a last axis, as has each result after its
    first axis. A comparison is decided at t = 0.
    """
    jets = []
    for values, input_directions in zip(inputs, directions, strict=True):
        jets.append(jet := np.zeros((order + 1, *input_directions.shape)))
        jet[0], jet[1] = np.asarray(values)[..., None], input_directions
    results = interpret(graph, jets, functools.partial(_apply_rule, order + 1))
    return [np.broadcast_to(x, (*x.shape[:-1], directions[0].shape[-1])) for x in results]


def is_separable(graph: Graph) -> bool:
    """Whether each output is a sum of terms in one input element each, with no mixed derivative."""
    numbered = [x.astype(np.float64) for x in number_operands(graph.parameters)[0]]
    return not any(np.isnan(x).any() for x in interpret(graph, numbered, _find_source))


def _find_source(node: Node, *sources: Floats) -> Floats:
    """The input element that each element depends on.

    It is 0 for none, −1 for a sum of terms in several, and NaN for anything else.
    """
    if not node.is_varying or node.op in (*BOOLEAN_OPS, "floor", "argsort"):
        return np.zeros(node.shape)
    if node.op in LAYOUT_OPS:
        return apply_float_rule(node, *sources)
    if node.op in ("gather", "scatter") and (indices := node.inputs[1]).op == "constant":
        return apply_float_rule(node, sources[0], indices.attributes["value"], *sources[2:])
    if node.op not in ELEMENTWISE_ARITIES:
        has_one_factor = node.op == "dot" and not all(x.is_varying for x in node.inputs)
        has_mixed_source = any(np.isnan(x).any() for x in sources)
        is_mixed = has_mixed_source or not (node.op in LINEAR_OPS or has_one_factor)
        return np.full(node.shape, np.nan if is_mixed else -1)
    stacked = np.stack(np.broadcast_arrays(*sources))
    highest = stacked.max(0)
    is_single = ((stacked == highest) | (stacked == 0)).all(0) & (stacked >= 0).all(0)
    is_linear = np.full(node.shape, node.op in LINEAR_OPS or node.op == "select")
    if node.op in ("multiply", "multiply_no_nan", "divide"):
        is_linear = (stacked[node.op == "divide" :] == 0).any(0)
    return np.where(is_single, highest, np.where(is_linear & ~np.isnan(highest), -1, np.nan))
