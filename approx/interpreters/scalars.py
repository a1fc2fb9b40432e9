"""Lowering a graph of arrays to a graph of scalars, in which equal expressions are one node.

That makes a formula's structure visible however it was written. Only elementwise operations
remain. `add`, `maximum` and `minimum` may have any number of operands, and `square` and `x_log_x`
are added, since the range of each is narrower than that of a product.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial, reduce

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import xlogy

from approx.backends.validation import Floats
from approx.graph.nodes import Graph, Node, TraceError, sort_topologically
from approx.graph.primitives import ELEMENTWISE_ARITIES
from approx.interpreters.balls import IDENTITY_OPS, collect_array, map_rows
from approx.interpreters.deadline import check_deadline
from approx.interpreters.evaluation import interpret
from approx.interpreters.floats import ELEMENTWISE_FUNCTIONS, LAYOUT_RULES

type Scalars = NDArray[np.object_]
"""An object array of nodes of shape ()."""

ASSOCIATIVE_OPS = ("add", "maximum", "minimum")
COMMUTATIVE_OPS = (*ASSOCIATIVE_OPS, "multiply", "equal", "logical_and", "logical_or")
NEUTRAL_OPERANDS = {"add": 0.0, "multiply": 1.0, "maximum": -math.inf, "minimum": math.inf}
INFINITIES: dict[float | None, float] = {-math.inf: -1, math.inf: 1}
MAX_NODE_COUNT, MAX_INTEGER_EXPONENT, MAX_POLYGAMMA_ORDER = 1_000_000, 1 << 20, 18


def get_constant(node: Node) -> float | None:
    return float(node.attributes["value"]) if node.op == "constant" else None


class ScalarBuilder:
    """Makes each distinct expression once, so that `is` compares expressions."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Hashable, ...], Node] = {}

    def make_variable(self, name: str) -> Node:
        return self._intern_node("parameter", (), name=name)

    def make_constant(self, value: float) -> Node:
        if not math.isnan(value) and float(value) != value:
            # An integer above 2⁵³, or a long double.
            return self.apply("add", float(value), value - type(value)(float(value)))
        return self._intern_node(
            "constant", (), value=math.nan if math.isnan(value) else float(value)
        )

    def apply(self, op: str, *operands: Node | float) -> Node:
        inputs = [x if isinstance(x, Node) else self.make_constant(x) for x in operands]
        if op in NEUTRAL_OPERANDS:
            inputs = [x for x in inputs if get_constant(x) != NEUTRAL_OPERANDS[op]]
            if len(inputs) < 2:
                return inputs[0] if inputs else self.make_constant(NEUTRAL_OPERANDS[op])
        if op in COMMUTATIVE_OPS:
            inputs.sort(key=lambda node: node.serial)
        simplified = self._simplify_node(op, inputs)
        return self._intern_node(op, tuple(inputs)) if simplified is None else simplified

    def rebuild(self, roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
        """Replace variables, and merge each chain of an associative operation into one node."""
        nodes = sort_topologically(roots)
        use_counts = Counter([*roots, *(x for node in nodes for x in node.inputs)])
        rebuilt, chains = dict(replacements), dict[Node, list[Node]]()
        merged = {
            x
            for node in nodes
            for x in node.inputs
            if x.op == node.op in ASSOCIATIVE_OPS and use_counts[x] == 1
        }
        for node in nodes:
            check_deadline()
            operands = [y for x in node.inputs for y in chains.pop(x, None) or [rebuilt[x]]]
            if node in merged:
                chains[node] = operands
            elif node not in rebuilt:
                rebuilt[node] = self.apply(node.op, *operands) if operands else node
        return [rebuilt[root] for root in roots]

    def _intern_node(self, op: str, inputs: tuple[Node, ...], **attributes: Hashable) -> Node:
        if (key := (op, *inputs, *attributes.values())) not in self._nodes:
            if len(self._nodes) >= MAX_NODE_COUNT:
                raise TraceError(
                    f"approximation and exact must have at most {MAX_NODE_COUNT:,} scalar "
                    "operations together; got more"
                )
            self._nodes[key] = Node(op, inputs, attributes, (), "float64")
        return self._nodes[key]

    def _simplify_node(self, op: str, inputs: Sequence[Node]) -> Node | None:
        """An equivalent that has a narrower enclosure, and is defined at the same points."""
        match op, inputs, [get_constant(x) for x in inputs[:3]]:
            case "multiply", [a, b], _ if a is b:
                return self.apply("square", a)
            case "subtract", [a, b], _ if a is b:
                return self.apply("multiply", 0, a)
            case "subtract", [a, b], _:
                return self.apply("add", a, self.apply("negative", b))
            case "negative", _, [float(value)]:
                return self.make_constant(-value)
            case "multiply_no_nan", [a, b], _ if b.op == "log" and b.inputs[0] is a:
                return self.apply("x_log_x", a)
            case "select", [_, a, b], [float(condition), *_]:
                return a if condition else b
            case "power", [base, _], [_, float(exponent)]:
                return self._expand_power(base, exponent)
            case "polygamma", [_, x], [float(order), _] if order in range(MAX_POLYGAMMA_ORDER + 1):
                if not order:
                    return self.apply("digamma", x)
                factor = (1 if order % 2 else -1) * math.factorial(int(order))
                return self.apply("multiply", factor, self.apply("zeta", order + 1, x))
            case "less" | "less_equal" | "equal", _, values if INFINITIES.keys() & values:
                # Every real number compares with ±∞ as 0 does with ±1.
                signs = [
                    INFINITIES.get(get_constant(x)) or self.apply("multiply", 0, x) for x in inputs
                ]
                return self.apply(op, *signs)
        return None

    def _expand_power(self, base: Node, exponent: float) -> Node | None:
        if exponent == 0.5:
            return self.apply("sqrt", base)
        if not (abs(exponent) <= MAX_INTEGER_EXPONENT and exponent.is_integer()):
            return None
        if exponent < 0:
            return self.apply("divide", 1, self.apply("power", base, -exponent))
        if exponent < 2:
            return base if exponent else self.make_constant(1)
        square = self.apply("square", self.apply("power", base, exponent // 2))
        return self.apply("multiply", square, base) if exponent % 2 else square


def _map_elements(function: Callable[..., Node], *arrays: Scalars) -> Scalars:
    elements = np.broadcast(*arrays)
    return collect_array((function(*x) for x in elements), elements.shape, np.object_)


def _lower_constant(builder: ScalarBuilder, node: Node) -> Scalars:
    return _map_elements(builder.make_constant, node.attributes["value"].astype(object))


def _reduce_axes(
    op: str, builder: ScalarBuilder, x: Scalars, axes: Sequence[int], node: Node
) -> Scalars:
    count = math.prod(x.shape[axis] for axis in axes)
    rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(node.size, count)
    return collect_array((builder.apply(op, *row) for row in rows), node.shape, np.object_)


def _define_reduction(op: str) -> Callable[..., Scalars]:
    return lambda builder, node, x: _reduce_axes(op, builder, x, node.attributes["axes"], node)


def _lower_dot(builder: ScalarBuilder, node: Node, a: Scalars, b: Scalars) -> Scalars:
    products = _map_elements(partial(builder.apply, "multiply"), a[..., None], b[..., None, :, :])
    return _reduce_axes("add", builder, products, [-2], node)


def _lower_cumsum(builder: ScalarBuilder, node: Node, x: Scalars) -> Scalars:
    add = np.frompyfunc(partial(builder.apply, "add"), 2, 1)
    return add.accumulate(x, node.attributes["axis"])


def _select_element(builder: ScalarBuilder, elements: Sequence[Node], index: Node) -> Node:
    """`elements[index]`, which is undefined unless the index is certainly in range."""
    if (value := get_constant(index)) is not None and value in range(len(elements)):
        return elements[int(value)]
    result = elements[-1]
    for position in reversed(range(len(elements) - 1)):
        is_reached = builder.apply("less_equal", index, position)
        result = builder.apply("select", is_reached, elements[position], result)
    return _require_index(builder, index, len(elements), result)


def _require_index(builder: ScalarBuilder, index: Node, length: int, result: Node) -> Node:
    bounds = builder.apply("less_equal", 0, index), builder.apply("less", index, length)
    return builder.apply("select", builder.apply("logical_and", *bounds), result, math.nan)


def _lower_gather(builder: ScalarBuilder, _node: Node, x: Scalars, indices: Scalars) -> Scalars:
    return _map_elements(partial(_select_element, builder, x.ravel().tolist()), indices)


def _lower_scatter(
    builder: ScalarBuilder, node: Node, x: Scalars, indices: Scalars, updates: Scalars
) -> Scalars:
    result = x.flatten()
    for index, update in zip(indices.flat, updates.flat, strict=True):
        value = get_constant(index)
        is_known = value is not None and value in range(x.size)
        for position in [int(value or 0)] if is_known else range(x.size):
            old = result[position]
            new = update if node.op == "scatter" else builder.apply("add", old, update)
            if not is_known:
                new = builder.apply("select", builder.apply("equal", index, position), new, old)
                new = _require_index(builder, index, x.size, new)
            result[position] = new
    return result.reshape(x.shape)


def _lower_argsort(builder: ScalarBuilder, node: Node, x: Scalars) -> Scalars:
    def argsort_row(row: list[Node]) -> list[Node]:
        ranks = [
            builder.apply(
                "add",
                *(builder.apply("less_equal", y, element) for y in row[:index]),
                *(builder.apply("less", y, element) for y in row[index + 1 :]),
            )
            for index, element in enumerate(row)
        ]
        order = []
        for position in range(len(row)):
            source = builder.make_constant(0)
            for index, rank in enumerate(ranks[1:], 1):
                source = builder.apply(
                    "select", builder.apply("equal", rank, position), index, source
                )
            order.append(source)
        return order

    return map_rows(argsort_row, x, node.attributes["axis"])


LOWERING_RULES: dict[str, Callable[..., Scalars]] = {
    **dict.fromkeys(
        ELEMENTWISE_ARITIES,
        lambda builder, node, *x: _map_elements(partial(builder.apply, node.op), *x),
    ),
    **dict.fromkeys(IDENTITY_OPS, lambda _builder, node, x, *_: np.broadcast_to(x, node.shape)),
    **dict.fromkeys(LAYOUT_RULES, lambda _builder, node, *x: LAYOUT_RULES[node.op](node, *x)),
    **dict.fromkeys(("scatter", "scatter_add"), _lower_scatter),
    "constant": _lower_constant,
    "pi": lambda builder, _node: np.array(builder.apply("pi"), object),
    "reduce_sum": _define_reduction("add"),
    "reduce_max": _define_reduction("maximum"),
    "reduce_min": _define_reduction("minimum"),
    "cumsum": _lower_cumsum,
    "dot": _lower_dot,
    "gather": _lower_gather,
    "argsort": _lower_argsort,
}


def lower_graph(builder: ScalarBuilder, graph: Graph, inputs: Sequence[Scalars]) -> list[Scalars]:
    """The scalar expression for each element of each output, in terms of those of `inputs`.

    Examples
    --------
    >>> from approx.graph.nodes import make_parameter
    >>> builder, x = ScalarBuilder(), make_parameter("x", (2,), "float64")
    >>> variables = np.array([builder.make_variable(name) for name in "ab"], object)
    >>> outputs = (x[0] * x[1], (x * x[::-1])[1])
    >>> first, second = lower_graph(builder, Graph((x,), outputs), [variables])
    >>> first.item() is second.item()
    True
    """
    return interpret(graph, inputs, lambda node, *x: LOWERING_RULES[node.op](builder, node, *x))


_FLOAT_FUNCTIONS: dict[str, Callable[..., ArrayLike]] = {
    **ELEMENTWISE_FUNCTIONS,
    **{op: partial(lambda f, *terms: reduce(f, terms), getattr(np, op)) for op in ASSOCIATIVE_OPS},
    "square": np.square,
    "x_log_x": lambda x: xlogy(x, x),
    "pi": lambda: np.pi,
}


@np.errstate(all="ignore")
def estimate_scalars(graph: Graph, inputs: Sequence[Floats]) -> list[Floats]:
    """The outputs of a graph of scalars in float64, on arrays of points that broadcast."""

    def apply_rule(node: Node, *operands: Floats) -> Floats:
        value = get_constant(node)
        return np.asarray(_FLOAT_FUNCTIONS[node.op](*operands) if value is None else value, float)

    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    return [np.broadcast_to(x, shape) for x in interpret(graph, inputs, apply_rule)]
