"""Which constants of a trace depend on the length of an axis, found by tracing other lengths."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from approx.graph.nodes import Graph, Node, RealArray
from approx.repair.terms import AXIS_OPS, Term, as_term, make_term
from approx.tracing.trace import Trace

type Arrays = Sequence[RealArray]

LENGTH_INCREMENTS = (2, 9, 20)
LENGTH_FUNCTIONS: tuple[tuple[Callable[[int], float], Callable[[Term], Term]], ...] = (
    (lambda n: n, lambda n: n),
    (lambda n: 1 / n, lambda n: 1 / n),
    (lambda n: 1 / (n - 1), lambda n: 1 / (n - 1)),
    (math.log, lambda n: make_term("log", n)),
    (math.lgamma, lambda n: make_term("gammaln", n)),
    (math.sqrt, lambda n: make_term("sqrt", n)),
    (lambda n: n**-0.5, lambda n: 1 / make_term("sqrt", n)),
    (lambda n: n * n, lambda n: n * n),
    (lambda n: n * (n - 1), lambda n: n * (n - 1)),
)


def list_lengths(arrays: Arrays) -> list[int]:
    return sorted({length for x in arrays for length in x.shape if length > 1})


def resize_axes(arrays: Arrays, length: int, new_length: int, rank: int = 64) -> list[RealArray]:
    """Extend each of the first `rank` axes that has this length, by repeating elements."""

    def resize_array(array: RealArray) -> RealArray:
        for axis in np.flatnonzero(np.equal(array.shape[:rank], length)).tolist():
            resized = array.take(np.arange(new_length) % length, axis)
            if length > 1 and array.dtype.kind == "f" and np.allclose(array.sum(axis), 1, 1e-6, 0):
                resized = resized / resized.sum(axis, keepdims=True)
            array = resized
        return array

    return list(map(resize_array, arrays))


def _pair_nodes(graph: Graph, other: Graph) -> dict[Node, Node] | None:
    """The counterpart of each node, if the graphs differ only in shapes and constants."""
    pairs: dict[Node, Node] = {}
    stack = list(zip(graph.outputs, other.outputs, strict=False))
    while stack:
        node, counterpart = stack.pop()
        if node not in pairs:
            if (node.op, len(node.inputs)) != (counterpart.op, len(counterpart.inputs)):
                return None
            if node.op != "constant" and node.attributes != counterpart.attributes:
                return None
            pairs[node] = counterpart
            stack += zip(node.inputs, counterpart.inputs, strict=True)
            if node.op not in (*AXIS_OPS, "take_along_axis"):
                # The term has such a composite's definition, whose constants may be lengths.
                stack += zip(node.operands, counterpart.operands, strict=True)
    return pairs


class LengthAnalysis:
    """A trace, and traces with one length changed.

    Attributes
    ----------
    fixed_lengths
        The source is right only for these, although the function accepts others.
    """

    def __init__(self, trace_at: Callable[[Arrays], Trace], arrays: Arrays) -> None:
        self.trace_at = trace_at
        for length in (1, *list_lengths(arrays)):
            # A reduction over one row leaves no trace, and a square array's axes look alike.
            if any(x.shape.count(length) > (length > 1) for x in arrays):
                resized = resize_axes(arrays, length, max([1, *list_lengths(arrays)]) + 1, rank=1)
                arrays = resized if self.try_trace(resized) else arrays
        self.arrays, self.trace = arrays, trace_at(arrays)
        self.fixed_lengths = {1} if any(1 in x.shape for x in arrays) else set()
        self.variants: dict[int, dict[int, dict[Node, Node]]] = {}
        for length in list_lengths(arrays):
            for new_length in (length + increment for increment in LENGTH_INCREMENTS):
                other = self.try_trace(resize_axes(arrays, length, new_length))
                if pairs := other and _pair_nodes(self.trace.graph, other.graph):
                    self.variants.setdefault(length, {})[new_length] = pairs
                else:
                    self.fixed_lengths.add(length)

    def try_trace(self, arrays: Arrays) -> Trace | None:
        try:
            return self.trace_at(arrays)
        except Exception:  # noqa: BLE001 - the function may reject any other shape
            return None

    def generalize_constant(self, node: Node, get_size: Callable[[int], Term]) -> Term | None:
        """The constant as a function of one length, or None if it is none."""
        value, dependencies = node.attributes["value"], {}
        for length, variants in self.variants.items():
            values = {n: x.get(node, node).attributes["value"] for n, x in variants.items()}
            if not all(np.array_equal(x, value, equal_nan=True) for x in values.values()):
                dependencies[length] = {length: value, **values}
        if len(dependencies) == 1 and not value.ndim:
            ((length, values),) = dependencies.items()
            if len(values) > len(LENGTH_INCREMENTS) and (
                term := _fit_length_function(values, get_size(length))
            ):
                return term
        self.fixed_lengths |= dependencies.keys()
        return None


def _fit_length_function(values: dict[int, RealArray], size: Term) -> Term | None:
    """Fit a + b·g(size), for the first of `LENGTH_FUNCTIONS` that gives every value."""
    observed = np.array(list(values.values()))
    tolerance = 1e-6 if observed.dtype == np.float32 else 1e-14
    tolerance *= float(abs(observed).max())
    for function, build in LENGTH_FUNCTIONS:
        basis = np.array(list(map(function, values)), float)
        fitted_scale = (float(observed[-1]) - float(observed[0])) / (basis[-1] - basis[0])
        for scale in (Fraction(fitted_scale).limit_denominator(100), Fraction(fitted_scale)):
            residuals = observed - float(scale) * basis
            for offset in (Fraction(residuals[0]).limit_denominator(100), Fraction(residuals[0])):
                if abs(residuals - float(offset)).max() <= tolerance:
                    scaled = as_term(scale) * build(size)
                    return scaled + offset if offset > 0 else scaled - -offset
    return None
