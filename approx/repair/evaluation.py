"""The values of a term: in the user's library, as its source would give them, and as a graph."""

import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from scipy import special
lazy import jax

from approx.graph import primitives
from approx.graph.composites import COMPOSITES
from approx.graph.indexing import take_along_axis
from approx.graph.nodes import Graph, Node, RealArray, as_node, make_parameter
from approx.interpreters.source_code import ARRAY_MODULES, Library, format_operation
from approx.repair.layouts import parse_key
from approx.repair.patterns import instantiate_pattern, parse_pattern
from approx.repair.subroutines import SUBROUTINES, format_subroutine
from approx.repair.terms import (
    AXIS_OPS,
    REDUCTIONS,
    Term,
    as_term,
    list_subterms,
    make_elementwise_node,
    make_number_node,
)
from approx.tracing.containers import FORMATS


def format_term(term: Term, operands: Sequence[str], library: Library) -> str:
    """The expression for one operation, given those of its operands."""
    if term.op in SUBROUTINES:
        axis = [str(term.attribute[0])] if term.op in AXIS_OPS else []
        return f"_{term.op}({', '.join([*operands, *axis])})"
    attribute = term.attribute
    if term.op == "cast" and attribute in FORMATS:
        attribute = f"{ARRAY_MODULES[library]}.{attribute}"
    elif term.op == "cast" and library != "torch":
        attribute = f"{ARRAY_MODULES[library]}.result_type({attribute})"
    is_array = [x.is_array for x in term.inputs]
    return format_operation(term.op, operands, is_array, attribute, library)


def unfold_term(term: Term) -> Term:
    """The definition of a subroutine or a polynomial; any other term itself."""
    if term.op == "polynomial":
        *lower, highest = term.attribute
        return functools.reduce(
            lambda total, x: total * term.inputs[0] + x, reversed(lower), as_term(highest)
        )
    if (subroutine := SUBROUTINES.get(term.op)) is None:
        return term
    bindings = dict(zip(subroutine.parameters.split(", "), term.inputs, strict=False))
    pattern = parse_pattern(subroutine.definition)
    return instantiate_pattern(pattern, {**bindings, "axes": term.attribute})


@functools.cache
def _make_namespace(library: Library, precision: float) -> dict[str, object]:
    namespace: dict[str, object] = {"math": math, "np": np, "special": special}
    if library == "torch":
        torch = importlib.import_module("torch")
        namespace |= {"torch": torch, "F": torch.nn.functional}
    if library == "jax":
        namespace |= {"jax": jax, "jnp": jax.numpy, "jsp": jax.scipy}
    for name in SUBROUTINES:
        exec(format_subroutine(name, library, precision), namespace)
    return namespace


@functools.lru_cache(maxsize=4096)
def _compile_operation(
    parameters: str, expression: str, library: Library, precision: float
) -> Callable[..., object]:
    return eval(f"lambda {parameters}: {expression}", _make_namespace(library, precision))


def _round_constant(value: Fraction | float) -> float:
    """An inexact constant is perturbed, so that no candidate relies on how it is rounded."""
    if isinstance(value, float) or float(value) != value:
        return float(value) * (1 + 2.0**-51)
    return int(value) if value.denominator == 1 and abs(value) < 10**6 else float(value)


def _evaluate_polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients)


class FloatEvaluator:
    """The values of terms on one input. Each is computed once, by the code that is emitted."""

    def __init__(self, arguments: Mapping[str, Any], library: Library, precision: float) -> None:
        self.arguments, self.library, self.precision = arguments, library, precision
        self.values: dict[Term, Any] = {}

    def evaluate(self, term: Term) -> Any:
        if (value := self.values.get(term)) is None:
            value = self.apply(term, [self.evaluate(x) for x in term.inputs])
            self.values[term] = value
        return value

    def apply(self, term: Term, operands: Sequence[Any]) -> Any:
        match term.op:
            case "parameter":
                return self.arguments[term.attribute]
            case "constant":
                return _round_constant(term.attribute)
            case "tuple":
                return list(operands)
            case "polynomial":
                coefficients = list(map(float, reversed(term.attribute)))
                return self.call_function(term, _evaluate_polynomial, [*operands, coefficients])
        names = [f"_{index}" for index in range(len(operands))]
        expression = format_term(term, names, self.library)
        if term.op == "cast" and term.attribute in self.arguments:
            names.append(term.attribute)
            operands = [*operands, self.arguments[term.attribute]]
        function = _compile_operation(", ".join(names), expression, self.library, self.precision)
        return self.call_function(term, function, operands)

    def call_function(
        self, term: Term, function: Callable[..., object], operands: Sequence[Any]
    ) -> Any:
        return function(*operands)


def lower_terms(terms: Sequence[Term], arguments: Mapping[str, RealArray]) -> Graph:
    """A graph with these outputs, for NumPy arrays of the shapes of `arguments`."""
    parameters = {
        name: make_parameter(name, x.shape, x.dtype.name) for name, x in arguments.items()
    }
    nodes: dict[Term, Node] = {}

    def lower(root: Term) -> Node:
        for term in list_subterms(root, lambda x: x not in nodes):
            if term not in nodes:
                unfolded = unfold_term(term)
                if term.op == "parameter":
                    nodes[term] = parameters[term.attribute]
                elif unfolded is not term:
                    nodes[term] = lower(unfolded)
                else:
                    nodes[term] = _make_node(term, list(map(lower, term.inputs)))
        return nodes[root]

    return Graph(tuple(parameters.values()), tuple(map(lower, terms)))


def _make_node(term: Term, inputs: list[Node]) -> Node:
    op, attribute = term.op, term.attribute
    match op:
        case "constant":
            return make_number_node(attribute)
        case "array":
            return as_node(np.array(attribute))
        case "size":
            return make_number_node(Fraction(inputs[0].shape[attribute]))
        case "cast":
            return primitives.cast(inputs[0], "float64")
        case "index":
            return inputs[0][parse_key(attribute)]
        case "transpose":
            return primitives.transpose(inputs[0], attribute)
        case "concatenate":
            return primitives.concatenate(inputs, attribute[0])
        case "dot":
            return primitives.dot(*inputs)
        case "cumsum":
            return primitives.cumsum(inputs[0], attribute[0])
        case "sort" | "logcumsumexp":
            return COMPOSITES[op](inputs[0], axis=attribute[0])
        case "take_along_axis":
            return take_along_axis(*inputs, axis=attribute[0])
        case "one_hot":
            return primitives.equal(inputs[0], np.arange(inputs[1].attributes["value"]))
    if op not in AXIS_OPS:
        return make_elementwise_node(op, *inputs)
    options = {"keepdims": attribute is not None} if op in REDUCTIONS else {}
    return (COMPOSITES.get(op) or getattr(primitives, op))(*inputs, axes=attribute, **options)
