"""Reverse-mode differentiation, from nodes to nodes.

A zero cotangent contributes 0 even where the partial derivative is infinite or NaN, so a branch
that is not selected has no effect. At a kink the result is the mean of the one-sided derivatives.
"""

from collections.abc import Callable, Sequence

import numpy as np

from approx.graph.dtypes import BOOLEAN_OPS, is_float_dtype
from approx.graph.indexing import enumerate_elements
from approx.graph.nodes import (
    Graph,
    Node,
    Operand,
    Shape,
    TraceError,
    apply,
    attribute_to,
    make_parameter,
    sort_topologically,
)
from approx.graph.primitives import (
    broadcast,
    cos,
    cumsum,
    dot,
    equal,
    exp,
    gammaln,
    gather,
    get_reduced_shape,
    log,
    log1p,
    make_full,
    make_pi,
    multiply_no_nan,
    reduce_sum,
    reshape,
    scatter,
    scatter_add,
    select,
    sin,
    slice_axis,
    sqrt,
    swap_axes,
    transpose,
    with_gradient_of,
)
from approx.interpreters.evaluation import raise_unsupported
from approx.interpreters.floats import compute_source_indices

type Partial = Callable[..., Operand]


def _compute_gamma_density(a: Node, x: Node) -> Node:
    return exp(multiply_no_nan(a - 1, log(x)) - x - gammaln(a))


def _compute_beta_density(_y: Node, a: Node, b: Node, x: Node) -> Node:
    kernel = multiply_no_nan(a - 1, log(x)) + multiply_no_nan(b - 1, log1p(-x))
    return exp(kernel + gammaln(a + b) - gammaln(a) - gammaln(b))


def _define_bessel_partial(op: str, lower_sign: int, upper_sign: int) -> Partial:
    return lambda _y, order, x: (
        (lower_sign * apply(op, order - 1, x) + upper_sign * apply(op, order + 1, x)) / 2
    )


PARTIALS: dict[str, tuple[Partial | None, ...]] = {
    "divide": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "power": (
        lambda y, a, b: multiply_no_nan(b, a ** (b - 1)),
        lambda y, a, b: multiply_no_nan(y, log(a)),
    ),
    "sqrt": (lambda y, x: 0.5 / y,),
    "exp": (lambda y, x: y,),
    "expm1": (lambda y, x: exp(x),),
    "log": (lambda y, x: 1 / x,),
    "log1p": (lambda y, x: 1 / (1 + x),),
    "sin": (lambda y, x: cos(x),),
    "cos": (lambda y, x: -sin(x),),
    "tan": (lambda y, x: 1 + y * y,),
    "sinh": (lambda y, x: apply("cosh", x),),
    "cosh": (lambda y, x: apply("sinh", x),),
    "tanh": (lambda y, x: apply("cosh", x) ** -2,),
    "arcsin": (lambda y, x: 1 / sqrt(1 - x * x),),
    "arccos": (lambda y, x: -1 / sqrt(1 - x * x),),
    "arctan": (lambda y, x: 1 / (1 + x * x),),
    "arcsinh": (lambda y, x: 1 / sqrt(x * x + 1),),
    "arccosh": (lambda y, x: 1 / sqrt(x * x - 1),),
    "arctanh": (lambda y, x: 1 / (1 - x * x),),
    "erf": (lambda y, x: 2 * exp(-x * x) / sqrt(make_pi()),),
    "erfc": (lambda y, x: -2 * exp(-x * x) / sqrt(make_pi()),),
    "erfinv": (lambda y, x: sqrt(make_pi()) * exp(y * y) / 2,),
    "erfcinv": (lambda y, x: -sqrt(make_pi()) * exp(y * y) / 2,),
    "gamma": (lambda y, x: y * apply("digamma", x),),
    "gammaln": (lambda y, x: apply("digamma", x),),
    "digamma": (lambda y, x: apply("polygamma", 1, x),),
    "polygamma": (None, lambda y, order, x: apply("polygamma", order + 1, x)),
    "zeta": (None, lambda y, s, x: -s * apply("zeta", s + 1, x)),
    "gammainc": (None, lambda y, a, x: _compute_gamma_density(a, x)),
    "gammaincc": (None, lambda y, a, x: -_compute_gamma_density(a, x)),
    "betainc": (None, None, _compute_beta_density),
    "iv": (None, _define_bessel_partial("iv", 1, 1)),
    "kv": (None, _define_bessel_partial("kv", -1, -1)),
    "jv": (None, _define_bessel_partial("jv", 1, -1)),
    "yv": (None, _define_bessel_partial("yv", 1, -1)),
}
"""For each operand of a smooth primitive, its partial derivative from the result and the operands.

None stands for one that has no closed form.
"""


def _pull_back_smooth(node: Node, cotangent: Node, index: int) -> Node:
    if (partial := PARTIALS[node.op][index]) is None:
        problem = f"{node.op} has no derivative for argument {index}; expected a constant there"
        raise TraceError(problem, node.source_location)
    return multiply_no_nan(cotangent, partial(node, *node.inputs))


def _pull_back_product(node: Node, cotangent: Node, index: int) -> Node:
    product = multiply_no_nan(cotangent, other := node.inputs[1 - index])
    # A factor of 0 may be a mask, so it also cancels an infinite cotangent.
    return with_gradient_of(select(equal(other, 0), 0, product), product)


def _pull_back_extremum(node: Node, cotangent: Node, index: int) -> Node:
    operand, other = node.inputs[index], node.inputs[1 - index]
    is_selected = operand > other if node.op == "maximum" else operand < other
    return select(is_selected, cotangent, select(equal(operand, other), cotangent / 2, 0))


def _pull_back_reduction(node: Node, cotangent: Node, _index: int) -> Node:
    (x,), axes = node.inputs, node.attributes["axes"]
    kept_shape = get_reduced_shape(x, axes, keepdims=True)
    if node.op == "reduce_sum":
        return broadcast(reshape(cotangent, kept_shape), x.shape)
    is_selected = equal(x, reshape(node, kept_shape))
    fraction = reshape(cotangent, kept_shape) / reduce_sum(is_selected, axes, True)
    return select(is_selected, fraction, 0)


def _pull_back_cumsum(node: Node, cotangent: Node, _index: int) -> Node:
    axis, reverse = node.attributes["axis"], slice(None, None, -1)
    return slice_axis(cumsum(slice_axis(cotangent, axis, reverse), axis), axis, reverse)


def _pull_back_gather(node: Node, cotangent: Node, _index: int) -> Node:
    x = node.inputs[0]
    indices = node.inputs[1] if node.op == "gather" else compute_source_indices(node)
    return scatter_add(make_full(x.shape, 0, x.dtype), indices, cotangent)


def _pull_back_concatenate(node: Node, cotangent: Node, index: int) -> Node:
    axis = node.attributes["axis"]
    start = sum(part.shape[axis] for part in node.inputs[:index])
    return slice_axis(cotangent, axis, slice(start, start + node.inputs[index].shape[axis]))


def _pull_back_scatter(node: Node, cotangent: Node, index: int) -> Node:
    indices = node.inputs[1]
    if node.op == "scatter_add":
        return gather(cotangent, indices) if index else cotangent
    if not index:
        return scatter(cotangent, indices, 0)
    # Of the updates to one element, only the last has an effect.
    numbers = enumerate_elements(indices.shape)
    last_numbers = scatter(make_full(node.shape, -1, "int64"), indices, numbers)
    return select(equal(gather(last_numbers, indices), numbers), gather(cotangent, indices), 0)


def _pull_back_dot(node: Node, cotangent: Node, index: int) -> Node:
    a, b = node.inputs
    return dot(swap_axes(a), cotangent) if index else dot(cotangent, swap_axes(b))


PULLBACK_RULES: dict[str, Callable[[Node, Node, int], Node | None]] = {
    **dict.fromkeys(PARTIALS, _pull_back_smooth),
    **dict.fromkeys(
        (*BOOLEAN_OPS, "floor", "argsort", "stop_gradient", "constant", "pi"), lambda *_: None
    ),
    **dict.fromkeys(("add", "cast", "broadcast"), lambda node, g, index: g),
    **dict.fromkeys(("multiply", "multiply_no_nan"), _pull_back_product),
    **dict.fromkeys(("maximum", "minimum"), _pull_back_extremum),
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min"), _pull_back_reduction),
    **dict.fromkeys(("gather", "index"), _pull_back_gather),
    **dict.fromkeys(("scatter", "scatter_add"), _pull_back_scatter),
    "negative": lambda node, g, index: -g,
    "subtract": lambda node, g, index: -g if index else g,
    "absolute": lambda node, g, index: select((x := node.inputs[0]) > 0, g, select(x < 0, -g, 0)),
    "select": lambda node, g, index: select(node.inputs[0], *((g, 0) if index == 1 else (0, g))),
    "with_gradient_of": lambda node, g, index: g if index else None,
    "reshape": lambda node, g, index: reshape(g, node.inputs[0].shape),
    "transpose": lambda node, g, index: transpose(
        g, np.argsort(node.attributes["permutation"]).tolist()
    ),
    "concatenate": _pull_back_concatenate,
    "cumsum": _pull_back_cumsum,
    "dot": _pull_back_dot,
}
"""Each maps a node, its cotangent and an operand's index to that operand's cotangent, if any."""


def _sum_to_shape(x: Node, shape: Shape) -> Node:
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = [axis for axis, length in enumerate(padded) if length == 1 != x.shape[axis]]
    return reshape(reduce_sum(x, axes, True) if axes else x, shape)


def pull_back(
    outputs: Sequence[Node], cotangents: Sequence[Node], variables: Sequence[Node]
) -> list[Node]:
    """The gradient of Σ cotangent·output with respect to each of the nodes in `variables`."""
    nodes, dependent = sort_topologically(outputs, expand_composites=True), set(variables)
    for node in nodes:
        is_real = is_float_dtype(node.dtype) or node.op == "unsupported"
        if is_real and node.op != "stop_gradient" and not dependent.isdisjoint(node.operands):
            dependent.add(node)
    totals: dict[Node, Node] = {}

    def accumulate_cotangent(node: Node, cotangent: Node | None) -> None:
        if cotangent is not None:
            cotangent = _sum_to_shape(cotangent, node.shape)
            totals[node] = totals[node] + cotangent if node in totals else cotangent

    for output, cotangent in zip(outputs, cotangents, strict=True):
        accumulate_cotangent(output, broadcast(cotangent, output.shape))
    for node in reversed(nodes):
        if node not in totals or node in variables:
            continue
        with attribute_to(node.source_location):
            if node.definition is not None:
                accumulate_cotangent(node.definition, totals[node])
            elif node.op == "unsupported":
                raise_unsupported(node)
            else:
                for index, operand in enumerate(node.inputs):
                    if operand in dependent:
                        accumulate_cotangent(
                            operand, PULLBACK_RULES[node.op](node, totals[node], index)
                        )
    return [totals[x] if x in totals else make_full(x.shape, 0, x.dtype) for x in variables]


def differentiate(graph: Graph) -> Graph:
    """A graph from the parameters, and a cotangent for each output, to the parameters' gradients.

    Examples
    --------
    >>> from approx.interpreters.floats import evaluate_floats
    >>> x = make_parameter("x", (), "float64")
    >>> float(evaluate_floats(differentiate(Graph((x,), (x * x,))), [3.0, 1.0])[0])
    6.0
    """
    cotangents = [make_parameter("cotangent", x.shape, "float64") for x in graph.outputs]
    variables = [x for x in graph.parameters if is_float_dtype(x.dtype)]
    gradients = dict(zip(variables, pull_back(graph.outputs, cotangents, variables), strict=True))
    outputs = (
        gradients[x] if x in gradients else make_full(x.shape, 0, "float64")
        for x in graph.parameters
    )
    return Graph((*graph.parameters, *cotangents), tuple(outputs), graph.guards)
