"""Nodes and graphs. A node is one array, assigned once, and refers to the nodes of its operands."""

import itertools
import linecache
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from approx.graph.dtypes import infer_elementwise_dtype

type Shape = tuple[int, ...]
type BasicIndex = int | slice | EllipsisType | None
type RealArray = NDArray[np.floating | np.integer | np.bool_]
type Operand = Node | float | RealArray | np.generic


class SourceLocation(NamedTuple):
    """The line that called a library operation, and the library's name for that operation."""

    file: str = "<library>"
    line: int = 0
    operation: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


UNKNOWN_LOCATION = SourceLocation()
current_location = ContextVar("current_location", default=UNKNOWN_LOCATION)


@contextmanager
def attribute_to(location: SourceLocation) -> Iterator[None]:
    """Give `location` to the nodes that are built inside the block."""
    token = current_location.set(location)
    try:
        yield
    finally:
        current_location.reset(token)


class TraceError(ValueError):
    """The function has no exact value, because of what it does at `file` and `line`."""

    def __init__(self, problem: str, location: SourceLocation = UNKNOWN_LOCATION) -> None:
        super().__init__(problem, location)
        self.problem, self.file, self.line = problem, location.file, location.line

    def __str__(self) -> str:
        return f"{self.args[1]}: {self.problem}\n    {self.args[1].source}".rstrip()


def _define_operator(op: str, is_reflected: bool = False) -> Callable[[Node, Operand], Node]:
    return lambda a, b: apply(op, b, a) if is_reflected else apply(op, a, b)


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """The result of `op` on `inputs`. Operators build new nodes, except `==`, which is identity.

    Attributes
    ----------
    attributes
        The static arguments of `op`, such as `axes`.
    dtype
        The name of the dtype in the traced run; `int` or `float` for a Python number.
    definition
        For a composite, the same value built from `inputs` with simpler operations.
    serial
        Increases with each new node, so it is a topological order.
    is_varying
        Whether the value depends on a parameter.
    """

    op: str
    inputs: tuple[Node, ...]
    attributes: Mapping[str, Any]
    shape: Shape
    dtype: str
    source_location: SourceLocation = field(default_factory=current_location.get)
    definition: Node | None = None
    serial: int = field(default_factory=itertools.count().__next__, init=False)
    is_varying: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_varying = self.op == "parameter" or any(x.is_varying for x in self.inputs)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def operands(self) -> tuple[Node, ...]:
        """The nodes that an interpreter of primitives reads: a composite copies its definition."""
        return self.inputs if self.definition is None else (self.definition,)

    __array_ufunc__ = None
    __add__, __radd__ = _define_operator("add"), _define_operator("add", True)
    __sub__, __rsub__ = _define_operator("subtract"), _define_operator("subtract", True)
    __mul__, __rmul__ = _define_operator("multiply"), _define_operator("multiply", True)
    __truediv__, __rtruediv__ = _define_operator("divide"), _define_operator("divide", True)
    __pow__, __rpow__ = _define_operator("power"), _define_operator("power", True)
    __lt__, __gt__ = _define_operator("less"), _define_operator("less", True)
    __le__, __ge__ = _define_operator("less_equal"), _define_operator("less_equal", True)
    __and__, __or__ = _define_operator("logical_and"), _define_operator("logical_or")

    def __neg__(self) -> Node:
        return apply("negative", self)

    def __abs__(self) -> Node:
        return apply("absolute", self)

    def __invert__(self) -> Node:
        return apply("logical_not", self)

    def __bool__(self) -> bool:
        raise TypeError(f"{self!r} has no truth value; use `select`, or compare with None")

    def __getitem__(self, key: BasicIndex | tuple[BasicIndex, ...]) -> Node:
        """Basic indexing, with integers, slices, None and Ellipsis."""
        key = key if isinstance(key, tuple) else (key,)
        shape = np.broadcast_to(False, self.shape)[key].shape
        return Node("index", (self,), {"key": key}, shape, self.dtype)

    def __repr__(self) -> str:
        return f"<{self.op}: {self.dtype}{list(self.shape)}>"


def make_parameter(name: str, shape: Shape, dtype: str) -> Node:
    return Node("parameter", (), {"name": name}, shape, dtype)


def make_constant(value: ArrayLike, dtype: str | None = None) -> Node:
    """A constant that holds a copy of `value`."""
    is_python_number = type(value) in (int, float)
    array = np.array(value)
    dtype = dtype or (type(value).__name__ if is_python_number else array.dtype.name)
    return Node("constant", (), {"value": array}, array.shape, dtype)


def as_node(value: Operand) -> Node:
    return value if isinstance(value, Node) else make_constant(value)


def apply(op: str, *operands: Operand) -> Node:
    """An elementwise primitive. Its operands broadcast as in NumPy."""
    inputs = tuple(map(as_node, operands))
    shapes = {x.shape for x in inputs} - {()}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    return Node(op, inputs, {}, shape, infer_elementwise_dtype(op, [x.dtype for x in inputs]))


def sort_topologically(roots: Iterable[Node], expand_composites: bool = False) -> list[Node]:
    """The roots and all that they depend on, with each node after its operands."""
    stack = list(roots)
    visited = set(stack)
    while stack:
        node = stack.pop()
        for operand in node.operands if expand_composites else node.inputs:
            if operand not in visited:
                visited.add(operand)
                stack.append(operand)
    return sorted(visited, key=lambda node: node.serial)


class Guard(NamedTuple):
    """Python code branched on `node`, or used it as an index, when it had this `value`."""

    node: Node
    value: RealArray
    source_location: SourceLocation


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from `parameters` to `outputs`, which is valid where its `guards` hold.

    Examples
    --------
    >>> x = make_parameter("x", (3,), "float32")
    >>> print(Graph((x,), (apply("log", 1 + x),)))
    %0: float32[3] = parameter(name='x')
    %1: int[] = constant(value=1)
    %2: float32[3] = add(%1, %0)
    %3: float32[3] = log(%2)
    return %3
    """

    parameters: tuple[Node, ...]
    outputs: tuple[Node, ...]
    guards: tuple[Guard, ...] = ()

    @cached_property
    def nodes(self) -> list[Node]:
        """In topological order, with each composite as one node."""
        return sort_topologically([*self.parameters, *self.append_guards().outputs])

    @cached_property
    def schedule(self) -> list[tuple[Node, tuple[Node, ...], list[Node]]]:
        """Each node that the outputs need, its operands, and those that are dead after it."""
        live, steps = set(self.outputs), []
        for node in reversed(sort_topologically(self.outputs, expand_composites=True)):
            steps.append((node, node.operands, list(set(node.operands) - live)))
            live.update(node.operands)
        return steps[::-1]

    def with_outputs(self, outputs: Iterable[Node]) -> Graph:
        return Graph(self.parameters, tuple(outputs), self.guards)

    def append_guards(self) -> Graph:
        """The graph with the value of each guard as a further output."""
        return self.with_outputs([*self.outputs, *(guard.node for guard in self.guards)])

    def __str__(self) -> str:
        names = {node: f"%{index}" for index, node in enumerate(self.nodes)}
        lines = []
        for node, name in names.items():
            arguments = [names[x] for x in node.inputs] + [
                f"{key}={_format_attribute(value)}" for key, value in node.attributes.items()
            ]
            lines.append(
                f"{name}: {node.dtype}{list(node.shape)} = {node.op}({', '.join(arguments)})"
            )
        lines += [f"guard {names[x.node]} == {_format_attribute(x.value)}" for x in self.guards]
        return "\n".join([*lines, f"return {', '.join(names[x] for x in self.outputs)}"])


def _format_attribute(value: object) -> str:
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= 6 else "..."
    return repr(value)
