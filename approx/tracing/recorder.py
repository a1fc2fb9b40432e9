"""What the front ends share: source locations, guards, and values that leave the trace."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np

from approx.graph.dtypes import RANKS, is_float_dtype
from approx.graph.nodes import (
    Graph,
    Guard,
    Node,
    RealArray,
    SourceLocation,
    TraceError,
    current_location,
    make_constant,
    make_parameter,
)
from approx.graph.primitives import cast, make_full
from approx.interpreters.deadline import check_deadline
from approx.interpreters.exact import MIN_FLOAT64_RTOL, evaluate_exact

LIBRARY_MODULES = (
    *(f"approx.{name}" for name in ("tracing", "graph", "backends", "dirichlet", "draws")),
    *("approx.logistic", "approx.testing", "contextlib", "copy"),
    *("numpy", "scipy.special", "scipy._lib", "scipy._external", "torch", "jax"),
)
"""A line in these is a detail of one operation, so the line that called it is reported."""
FORMULA_MODULES = ("torch.distributions",)
MAX_DIVERGENCE_COUNT = 24
PLACEHOLDER = "<traced value>"


class UnresolvedError(TraceError):
    """Exact arithmetic could not decide a value or a branch at these inputs."""


class BridgeRequired(BaseException):
    """Not an `Exception`, so that no handler in the function under test catches it."""


@functools.cache
def is_library_module(module: str) -> bool:
    is_library = f"{module}.".startswith(tuple(f"{name}." for name in LIBRARY_MODULES))
    return is_library and not module.startswith(FORMULA_MODULES)


def locate_caller(operation: str = "") -> SourceLocation:
    """The innermost line of a formula that is running within the trace."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not call_traced.__code__:
        if not is_library_module(frame.f_globals.get("__name__") or ""):
            return SourceLocation(frame.f_code.co_filename, frame.f_lineno, operation)
        frame = frame.f_back
    return SourceLocation(operation=operation)


def _make_escape_error(route: str) -> TraceError:
    problem = f"a value leaves the trace through {route}, so what follows cannot be exact"
    return TraceError(problem, locate_caller())


def call_traced(function: Callable[..., object], arguments: Sequence[object]) -> Any:
    """The search for a source location stops at this frame."""
    return function(*arguments)


def embed_constant(values: RealArray, dtype: str) -> Node:
    """A node for an array that does not depend on the parameters."""
    if dtype not in RANKS:
        return Node("unsupported", (), {}, values.shape, dtype)
    if values.size > 1 and (values == values.flat[0]).all():
        return make_full(values.shape, values.flat[0], dtype)
    return make_constant(values, dtype)


class Recorder:
    """The state of one trace.

    Attributes
    ----------
    follows_exact
        Whether Python code sees the exact value of a guard, and not the floating-point one.
    divergences
        Where the two differed.
    observed
        If not None, the floating-point result of each library operation.
    escape
        The first value that left the trace. It is raised at the end, since the function under
        test may catch exceptions.
    text_escape
        The first value that became text. It has left the trace only if the result depends on that.
    bridges_numpy
        Whether NumPy code in a custom autograd function is traced. It patches both libraries, so
        the front end asks for it by raising `BridgeRequired`.
    """

    def __init__(
        self,
        follows_exact: bool = False,
        observes_values: bool = False,
        bridges_numpy: bool = False,
    ) -> None:
        self.follows_exact, self.bridges_numpy = follows_exact, bridges_numpy
        self.observed: dict[Node, RealArray] | None = {} if observes_values else None
        self.parameters: list[Node] = []
        self.inputs: list[RealArray] = []
        self.guards: list[Guard] = []
        self.divergences: list[SourceLocation] = []
        self.escape: TraceError | None = None
        self.text_escape: TraceError | None = None
        self.kernel_location: SourceLocation | None = None
        self.is_paused = self.is_finished = self.is_random = self.has_custom_backward = False

    def add_parameter(self, name: str, values: RealArray, dtype: str) -> Node:
        if dtype not in RANKS:
            raise TraceError(f"argument {name} has dtype {dtype}; expected real numbers")
        self.parameters.append(node := make_parameter(name, values.shape, dtype))
        self.inputs.append(np.array(values))
        return node

    def locate_operation(self, operation: str) -> SourceLocation:
        check_deadline()
        return self.kernel_location or locate_caller(operation)

    def record_escape(self, node: Node, route: str) -> None:
        if self.escape is None and node.is_varying:
            self.escape = _make_escape_error(route)

    def format_value(self, node: Node, format_text: Callable[[], str]) -> str:
        """A varying value becomes `PLACEHOLDER`, which can be printed but not parsed."""
        if self.is_finished or not node.is_varying:
            return format_text()
        self.text_escape = self.text_escape or _make_escape_error("a string")
        return PLACEHOLDER

    def concretize_node(self, node: Node, values: RealArray) -> RealArray:
        """The value of a boolean or integer node for Python code, which becomes a guard."""
        if not node.is_varying:
            return values
        location = locate_caller()
        if self.follows_exact:
            graph = Graph(tuple(self.parameters), (node,))
            with self.pause():
                exact = evaluate_exact(graph, self.inputs, MIN_FLOAT64_RTOL)[0].values
            if np.isnan(exact).any():
                raise UnresolvedError("exact arithmetic cannot decide this branch", location)
            if (exact != values).any():
                values = exact.astype(values.dtype)
                self.divergences.append(location)
            if len(self.divergences) > MAX_DIVERGENCE_COUNT:
                problem = "exact arithmetic keeps taking another branch here than floating point"
                raise UnresolvedError(problem, location)
        self.guards.append(Guard(node, np.array(values), location))
        return values

    def finish_node(
        self, node: Node | None, values: RealArray, dtype: str, operands: Sequence[Node]
    ) -> Node:
        """The node for a library's result, from that of its rule or None if it has no rule."""
        if node is None or node.shape != values.shape or dtype not in RANKS:
            if not any(x.is_varying for x in operands):
                return embed_constant(values, dtype)
            return Node("unsupported", tuple(operands), {}, values.shape, dtype)
        is_new = node.source_location is current_location.get() and node not in operands
        is_same_kind = is_float_dtype(dtype) == is_float_dtype(node.dtype) and dtype != "bool"
        if is_new and is_same_kind and self.kernel_location is None:
            node.dtype = dtype
        node = cast(node, dtype)
        if self.observed is not None and self.kernel_location is None:
            self.observed.setdefault(node, np.array(values))
        return node

    @contextmanager
    def pause(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    @contextmanager
    def define_kernel(self, name: str) -> Iterator[None]:
        """Operations in the block are the inside of one operation, whose floats nobody uses."""
        outer, self.kernel_location = self.kernel_location, self.locate_operation(name)
        try:
            yield
        finally:
            self.kernel_location = outer
