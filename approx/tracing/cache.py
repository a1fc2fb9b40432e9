"""The graph that is valid in exact arithmetic at given arguments, from a cache where possible."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from approx.backends.conversion import copy_to_host, is_tensor
from approx.graph.dtypes import is_float_dtype
from approx.graph.nodes import Graph, Node, RealArray, sort_topologically
from approx.graph.primitives import LAYOUT_OPS
from approx.interpreters.exact import MIN_FLOAT64_RTOL, evaluate_exact
from approx.interpreters.floats import evaluate_floats
from approx.tracing.fingerprint import compute_fingerprint
from approx.tracing.numpy_tracer import NumpyTracer
from approx.tracing.structures import are_equal, list_leaves_with_paths
from approx.tracing.trace import Trace, call_on_copies, trace_function

MAX_ENTRY_COUNT, MAX_NODE_COUNT, MAX_STORED_SIZE = 256, 2000, 1 << 16
EXACT_OPS = frozenset(
    {*LAYOUT_OPS, "parameter", "constant", "gather", "select", "stop_gradient"}
    | {"negative", "absolute", "maximum", "minimum", "reduce_max", "reduce_min"}
)
"""Floating point computes them without rounding."""


@dataclass(frozen=True)
class _Entry:
    trace: Trace
    guard_graph: Graph
    has_rounded_guards: bool

    def holds_at(self, inputs: Sequence[RealArray]) -> bool:
        guards = self.trace.graph.guards
        if not guards:
            return True
        if self.has_rounded_guards:
            values = [x.values for x in evaluate_exact(self.guard_graph, inputs, MIN_FLOAT64_RTOL)]
        else:
            values = evaluate_floats(self.guard_graph, inputs)
        return all((x == guard.value).all() for x, guard in zip(values, guards, strict=True))


_entries: OrderedDict[Hashable, _Entry] = OrderedDict()
_lock = threading.Lock()


def resolve_trace(
    function: Callable[..., object],
    arguments: Sequence[object],
    *,
    prepare: Callable[[Sequence[object]], Sequence[object]] | None = None,
    reports_divergences: bool = True,
    uses_cache: bool = True,
) -> Trace:
    """A trace whose guards hold in exact arithmetic at `arguments`.

    A graph is reused for a function with the same code and state, on arguments of the same shapes
    and dtypes. `Trace.results` then holds the values of an earlier call.

    Parameters
    ----------
    prepare
        Converts the arguments for the function, if it has to run, and keeps their values.
    reports_divergences
        Reuse no graph whose guards floating point might decide otherwise, so that
        `Trace.divergences` is complete.
    """
    key, inputs = _make_key(function, arguments)
    entry = _entries.get(key) if uses_cache else None
    is_usable = entry and not (reports_divergences and entry.has_rounded_guards)
    if entry and is_usable and entry.holds_at(inputs):
        return replace(entry.trace, inputs=inputs, is_cached=True)
    arguments = prepare(arguments) if prepare else arguments
    untraced = call_on_copies(function, arguments)
    trace = trace_function(function, arguments)
    is_repeatable = are_equal(untraced, trace.results)
    # Tracing may also switch a library's fast path off, and so change the last bits.
    is_random = not (is_repeatable or are_equal(untraced, call_on_copies(function, arguments)))
    is_random |= trace.is_random
    entry = _make_entry(trace)
    if entry.has_rounded_guards and not entry.holds_at(trace.inputs):
        return replace(trace_function(function, arguments, follows_exact=True), is_random=is_random)
    if key is not None and is_repeatable and _is_cacheable(trace, inputs):
        with _lock:
            _entries[key] = entry
            while len(_entries) > MAX_ENTRY_COUNT:
                _entries.popitem(last=False)
    return replace(trace, is_random=is_random)


def _make_key(
    function: Callable[..., object], arguments: Sequence[object]
) -> tuple[Hashable, list[RealArray]]:
    leaves = list_leaves_with_paths(arguments)
    has_tensors = any(is_tensor(leaf) for _, leaf in leaves)
    inputs, static = [], []
    signature: list[Hashable] = []
    for path, leaf in leaves:
        if has_tensors and is_tensor(leaf):
            inputs.append(copy_to_host(leaf))
            signature.append(
                (path, leaf.dtype, leaf.shape, leaf.stride(), leaf.device, leaf.requires_grad)
            )
        elif not has_tensors and NumpyTracer.is_data(leaf):
            inputs.append(array := np.asarray(leaf))
            signature.append((path, type(leaf).__name__, array.dtype, array.shape, array.strides))
        else:
            static.append((path, leaf))
    fingerprint = compute_fingerprint((function, static) if static else function)
    if fingerprint is None:
        return None, inputs
    return (fingerprint, *map(type, arguments), *signature, _get_torch_state()), inputs


def _get_torch_state() -> Hashable:
    if (torch := sys.modules.get("torch")) is None:
        return None
    return torch.get_default_dtype(), torch.is_grad_enabled(), torch._C._is_any_autocast_enabled()


def _make_entry(trace: Trace) -> _Entry:
    graph = trace.graph
    guard_graph = Graph(graph.parameters, tuple(guard.node for guard in graph.guards))
    nodes = sort_topologically(guard_graph.outputs, expand_composites=True)
    is_rounded = any(_may_round(node) for node in nodes)
    return _Entry(trace, guard_graph, is_rounded)


def _may_round(node: Node) -> bool:
    if node.op == "constant":
        # A Python float is rounded to the dtype of the array that it is compared with.
        value = node.attributes["value"]
        with np.errstate(over="ignore"):
            return node.dtype == "float" and bool(
                abs(value) < np.inf and not (value * 4 % 1 == 0 and abs(value) <= 32)
            )
    if node.op == "unsupported":
        return True
    if node.definition is not None or node.op in EXACT_OPS:
        return False
    return is_float_dtype(node.dtype) or node.op in ("multiply", "power", "cast")


def _is_cacheable(trace: Trace, inputs: Sequence[RealArray]) -> bool:
    nodes = trace.graph.nodes
    stored = [*trace.graph.parameters, *trace.graph.outputs]
    stored += [node for node in nodes if node.op == "constant"]
    is_small = len(nodes) <= MAX_NODE_COUNT and sum(x.size for x in stored) <= MAX_STORED_SIZE
    return (
        is_small and not (trace.is_random or trace.text_escape) and len(inputs) == len(trace.inputs)
    )
