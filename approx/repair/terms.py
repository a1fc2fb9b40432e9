"""Terms: expressions that hold for any batch size and K, with equal terms as one object.

A graph records one run, at fixed shapes. A term refers to lengths by name, and its reductions keep
their axes, so that algebra on terms needs no reshaping.
"""

import functools
import math
import operator
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from approx.graph.composites import COMPOSITES
from approx.graph.dtypes import BOOLEAN_OPS
from approx.graph.nodes import Graph, Node, Shape, apply, make_constant
from approx.interpreters.balls import evaluate_balls

type TermLike = Term | Fraction | float

REDUCTIONS = frozenset(
    {"reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_all", "reduce_any"}
    | {"mean", "logsumexp", "log_sum_exp_shifted"}
)
AXIS_OPS = REDUCTIONS | {"softmax", "log_softmax", "sum_other_classes"}
AXIS_OPS |= {"cumsum", "logcumsumexp", "sort"}
"""Their attribute is a tuple of negative axes, or None for all."""
STRUCTURAL_OPS = frozenset(
    {"parameter", "array", "size", "index", "transpose", "concatenate", "dot", "take_along_axis"}
    | {"one_hot", "tuple"}
)
CONDITION_OPS = BOOLEAN_OPS | {"not_equal", "isinf", "isfinite", "one_hot"}
CONDITION_OPS |= {"reduce_all", "reduce_any"}
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
}
CONSTANT_PRECISION = 256


def _define_operator(op: str, is_reflected: bool = False) -> Callable[[Term, TermLike], Term]:
    return lambda a, b: make_term(op, b, a) if is_reflected else make_term(op, a, b)


class Term:
    """`op` applied to `inputs`. Build one with `make_term`.

    Attributes
    ----------
    attribute
        The static argument of `op`: a name, a number, axes or an index.
    shape
        In the traced run. It shows along which axes the value varies.
    is_array
        False for a Python number: a constant, or a function of lengths.
    sort_key
        The depth, and a digest that is the same in every process.
    """

    __slots__ = ("__weakref__", "attribute", "inputs", "is_array", "op", "shape", "sort_key")

    def __init__(self, op: str, inputs: tuple[Term, ...], attribute: Any, shape: Shape) -> None:
        self.op, self.inputs, self.attribute, self.shape = op, inputs, attribute, shape
        self.is_array: bool = op in ("parameter", "array") or (
            op != "size" and any(x.is_array for x in inputs)
        )
        keys = [x.sort_key for x in inputs]
        depth = 1 + max((key[0] for key in keys), default=0)
        self.sort_key: tuple[int, int] = depth, zlib.crc32(f"{op}{attribute}{keys}".encode())

    __add__, __radd__ = _define_operator("add"), _define_operator("add", True)
    __sub__, __rsub__ = _define_operator("subtract"), _define_operator("subtract", True)
    __mul__, __rmul__ = _define_operator("multiply"), _define_operator("multiply", True)
    __truediv__, __rtruediv__ = _define_operator("divide"), _define_operator("divide", True)
    __pow__ = _define_operator("power")

    def __neg__(self) -> Term:
        return make_term("negative", self)

    def __abs__(self) -> Term:
        return make_term("absolute", self)

    @property
    def number(self) -> Fraction | None:
        """The value of a finite constant."""
        is_finite = self.op == "constant" and isinstance(self.attribute, Fraction)
        return self.attribute if is_finite else None

    @property
    def is_elementwise(self) -> bool:
        return self.op not in AXIS_OPS and self.op not in STRUCTURAL_OPS

    def varies_along(self, axes: Iterable[int] | None) -> bool:
        tested_axes = range(-len(self.shape), 0) if axes is None else axes
        return any(-axis <= len(self.shape) and self.shape[axis] > 1 for axis in tested_axes)

    def __repr__(self) -> str:
        if self.op == "constant":
            return f"{float(self.attribute):g}"
        return f"{self.op}({str(list(self.inputs))[1:-1]})" if self.inputs else str(self.attribute)


_interned: weakref.WeakValueDictionary[tuple[Hashable, ...], Term] = weakref.WeakValueDictionary()


def intern_term(op: str, inputs: tuple[Term, ...], attribute: Hashable, shape: Shape) -> Term:
    key = op, inputs, attribute, shape
    return _interned.get(key) or _interned.setdefault(key, Term(*key))


def as_term(value: TermLike) -> Term:
    if isinstance(value, Term):
        return value
    is_finite = not isinstance(value, float) or math.isfinite(value)
    return intern_term("constant", (), Fraction(value) if is_finite else value, ())


def make_term(
    op: str, *operands: TermLike, attribute: Any = None, shape: Shape | None = None
) -> Term:
    """A term with constants folded and neutral operands removed. A structural op needs `shape`."""
    inputs = tuple(map(as_term, operands))
    if (folded := _fold_constants(op, inputs)) is not None:
        return folded
    if op == "multiply" and inputs[0] is inputs[1]:
        return inputs[0] ** 2
    if shape is None:
        shapes = {x.shape for x in inputs}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        if op in REDUCTIONS:
            kept = (1 if n - len(shape) in attribute else x for n, x in enumerate(shape))
            shape = () if attribute is None else tuple(kept)
    return intern_term(op, inputs, attribute, shape)


def _fold_constants(op: str, inputs: tuple[Term, ...]) -> Term | None:
    numbers = [x.number for x in inputs]
    if inputs and None not in numbers:
        if op in ARITHMETIC and (op != "divide" or numbers[1]):
            return as_term(ARITHMETIC[op](*numbers))
        if op in ("cast", "stop_gradient", "hold"):
            return inputs[0]
        if (value := evaluate_constant(op, *numbers)) is not None:
            return as_term(value)
    match op, numbers, inputs:
        case (("add" | "subtract"), [_, 0], _) | (("multiply" | "divide" | "power"), [_, 1], _):
            return inputs[0]
        case ("add", [0, _], _) | ("multiply", [1, _], _):
            return inputs[1]
        case ("multiply", [0, _] | [_, 0], _) | ("reduce_sum", [0], _):
            return as_term(0)
        case ("subtract", [0, _], _) | ("multiply", [-1, _], _):
            return -inputs[1]
        case "exp", _, [Term(op="log_softmax", inputs=[logits], attribute=axes)]:
            return make_term("softmax", logits, attribute=axes)
        case "divide", _, [Term(op="exp", inputs=[Term(op="subtract", inputs=[x, shift])]), total]:
            is_total = total.op == "reduce_sum" and total.inputs[0] is inputs[0]
            axes = total.attribute
            is_maximum = (shift.op, shift.inputs, shift.attribute) == ("reduce_max", (x,), axes)
            if is_total and is_maximum and len(axes or ()) == 1:
                return make_term("softmax", x, attribute=axes)
        case "negative", _, [Term(op="negative", inputs=[inner])]:
            return inner
        case (("add" | "subtract"), _, [first, Term(op="negative", inputs=[inner])]):
            return first - inner if op == "add" else first + inner
        case "add", _, [Term(op="negative", inputs=[inner]), second]:
            return second - inner
        case "select", [Fraction() as condition, _, _], _:
            return inputs[1] if condition else inputs[2]
    return None


def make_elementwise_node(op: str, *operands: Node) -> Node:
    return COMPOSITES[op](*operands) if op in COMPOSITES else apply(op, *operands)


def make_number_node(value: Fraction | float) -> Node:
    """Exact to 150 bits."""
    if isinstance(value, float) or float(value) == value:
        return make_constant(float(value))
    second = value - Fraction(float(value))
    return make_constant(float(value)) + float(second) + float(second - Fraction(float(second)))


@functools.lru_cache(maxsize=4096)
def evaluate_constant(op: str, *numbers: Fraction) -> Fraction | None:
    """The value of an elementwise operation of the graph, or None if it has no finite one."""
    try:
        graph = Graph((), (make_elementwise_node(op, *map(make_number_node, numbers)),))
        ball = evaluate_balls(graph, [], CONSTANT_PRECISION)[0].item()
    except KeyError, TypeError, OverflowError:
        return None
    if not ball.is_finite():
        return None
    if (integer := ball.unique_fmpz()) is not None:
        return Fraction(int(integer))
    mantissa, exponent = map(int, ball.mid().man_exp())
    is_in_range = abs(exponent + mantissa.bit_length()) < 1000
    return mantissa * Fraction(2) ** exponent if is_in_range else None


def list_subterms(root: Term, descends: Callable[[Term], bool] = lambda _: True) -> list[Term]:
    """Each after its inputs. The array whose length a `size` reads does not count as its input."""
    visited: dict[Term, None] = {}

    def visit_term(term: Term) -> None:
        if term not in visited:
            for operand in term.inputs if term.op != "size" and descends(term) else ():
                visit_term(operand)
            visited[term] = None

    visit_term(root)
    return list(visited)


def list_outputs(term: Term) -> tuple[Term, ...]:
    return term.inputs if term.op == "tuple" else (term,)


def map_consumers(root: Term) -> dict[Term, list[Term]]:
    """For each subterm, the terms that have it as an input."""
    consumers: dict[Term, list[Term]] = {}
    for term in list_subterms(root):
        for operand in term.inputs:
            consumers.setdefault(operand, []).append(term)
    return consumers


def rebuild_term(term: Term, inputs: Iterable[Term]) -> Term:
    if (inputs := tuple(inputs)) == term.inputs:
        return term
    shape = term.shape if term.op in STRUCTURAL_OPS else None
    return make_term(term.op, *inputs, attribute=term.attribute, shape=shape)


def transform_term(root: Term, rewrite: Callable[[Term], Term]) -> Term:
    """Apply `rewrite` to each subterm, after its inputs."""
    rebuilt: dict[Term, Term] = {}
    for term in list_subterms(root):
        inputs = term.inputs if term.op == "size" else (rebuilt[x] for x in term.inputs)
        rebuilt[term] = rewrite(rebuild_term(term, inputs))
    return rebuilt[root]


def replace_subterms(root: Term, replacements: Mapping[Term, Term]) -> Term:
    rebuilt = dict(replacements)
    for term in list_subterms(root, lambda x: x not in replacements):
        if term not in rebuilt and term.op != "size":
            rebuilt[term] = rebuild_term(term, (rebuilt.get(x, x) for x in term.inputs))
    return rebuilt.get(root, root)


def make_size(arrays: Iterable[Term], length: int) -> Term | None:
    """The first axis among `arrays` that has this length in the traced run."""
    for array in arrays:
        if length in array.shape:
            axis = -1 - array.shape[::-1].index(length)
            return make_term("size", array, attribute=axis, shape=())
    return None


def make_count(term: Term, axes: Iterable[int] | None) -> Term:
    """The number of elements that a reduction of `term` over `axes` combines."""
    parameters = [x for x in list_subterms(term) if x.op == "parameter"]
    parameters.sort(key=lambda x: x.attribute)
    lengths = term.shape if axes is None else [term.shape[axis] for axis in axes]
    sizes = (make_size([*parameters, term], length) for length in lengths if length > 1)
    return math.prod(filter(None, sizes), start=as_term(1))
