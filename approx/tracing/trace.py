"""Running a function once, to get the graph of what it computes."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from traceback import walk_tb
from typing import Any, Protocol

import numpy as np

from approx.backends.conversion import is_jax_array, is_tensor
from approx.graph.nodes import UNKNOWN_LOCATION, Graph, Node, RealArray, SourceLocation, TraceError
from approx.tracing.jax_arrays import make_jax_array, match_precision
from approx.tracing.kernel_definitions import Kernel, intercept_kernels
from approx.tracing.numpy_tracer import NumpyTracer
from approx.tracing.recorder import (
    BridgeRequired,
    Recorder,
    UnresolvedError,
    call_traced,
    embed_constant,
    is_library_module,
)
from approx.tracing.structures import are_equal, list_leaves, list_leaves_with_paths, map_leaves
lazy from approx.tracing.jax_tracer import JaxTracer
lazy from approx.tracing.torch_tracer import TorchTracer


class Tracer(Protocol):
    """A front end."""

    def is_data(self, value: object, /) -> bool:
        """Whether an argument becomes a parameter. Any other is static."""

    def wrap_argument(self, name: str, value: Any, /) -> object: ...

    def activate(self, function: Callable[..., object], /) -> AbstractContextManager[None]: ...

    def replace_kernel(
        self, name: str, compute: Kernel, define: Kernel | None, inputs: Sequence[object]
    ) -> Any: ...

    def unwrap_result(self, value: object, /) -> tuple[object, Node] | None:
        """The untraced array and its node, if the value is one of this front end's arrays."""

    def release_arrays(self) -> None:
        """Leave nothing of the trace in the arrays that outlive it."""


class OutputIndex(int):
    """In `Trace.structure`, the index of an output of the graph."""


@dataclass(frozen=True)
class Trace:
    """One traced run.

    Attributes
    ----------
    inputs
        The value of each parameter, as a NumPy array.
    results
        The floating-point value of each output, as the function returned it.
    structure
        The function's result with an `OutputIndex` for each array or number.
    observed
        With `observes_values`, the floating-point result of each library operation.
    divergences
        With `follows_exact`, where floating point would have taken another branch.
    text_escape
        Set if a value became text. On these inputs the result did not depend on that text.
    """

    graph: Graph
    inputs: list[RealArray]
    results: list[Any]
    structure: Any
    observed: dict[Node, RealArray]
    divergences: tuple[SourceLocation, ...]
    is_random: bool
    has_custom_backward: bool
    text_escape: TraceError | None
    is_cached: bool = False

    def unflatten(self, outputs: Sequence[object]) -> object:
        """One value for each output, in the structure of the function's result."""
        return map_leaves(lambda x: outputs[x] if type(x) is OutputIndex else x, self.structure)


def call_on_copies(function: Callable[..., object], arguments: Sequence[Any]) -> Any:
    """Call it untraced, without the floating-point warnings that extreme inputs cause."""

    def copy_leaf(leaf: Any) -> Any:
        if is_tensor(leaf):
            return leaf.detach().clone().requires_grad_(leaf.requires_grad)
        if is_jax_array(leaf) and JaxTracer.is_data(leaf):
            return make_jax_array(leaf)
        return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf

    with np.errstate(all="ignore"), match_precision(arguments):
        return function(*map_leaves(copy_leaf, list(arguments)))


def get_parameter_names(function: Callable[..., object], defaults: Sequence[str]) -> list[str]:
    """The names of the first positional parameters, and `defaults` where they have none."""
    names: list[str] = []
    with suppress(TypeError, ValueError):
        # An annotation may name what only a type checker imports.
        target = getattr(function, "forward", function)
        parameters = inspect.signature(target, annotation_format=Format.STRING).parameters.values()
        names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    return [*names, *defaults[len(names) :]][: len(defaults)]


def trace_function(
    function: Callable[..., object],
    arguments: Sequence[Any],
    *,
    follows_exact: bool = False,
    observes_values: bool = False,
) -> Trace:
    """Trace `function(*arguments)` with the front end that the arguments call for.

    Call the function on such arguments first, so that no import or cache fills during the trace.
    The graph is valid where its guards hold in exact arithmetic, which `resolve_trace` ensures.

    Parameters
    ----------
    follows_exact
        Give Python code the exact value of each guard, and not the floating-point one.
    observes_values
        Keep the floating-point result of each operation.

    Raises
    ------
    TraceError
        If a value leaves the trace. An unknown operation raises only when it is interpreted.

    Examples
    --------
    >>> print(trace_function(lambda x: np.exp(x).sum(-1), [np.ones((2, 3))]).graph)
    %0: float64[2, 3] = parameter(name='x')
    %1: float64[2, 3] = exp(%0)
    %2: float64[2] = reduce_sum(%1, axes=(-1,), keepdims=False)
    return %2
    """
    with suppress(BridgeRequired):
        return _record_trace(function, arguments, Recorder(follows_exact, observes_values))
    recorder = Recorder(follows_exact, observes_values, bridges_numpy=True)
    return _record_trace(function, arguments, recorder)


def _record_trace(
    function: Callable[..., object], arguments: Sequence[Any], recorder: Recorder
) -> Trace:
    leaves, traced = list_leaves(arguments), function
    tracer: Tracer
    if any(map(is_jax_array, leaves)):
        tracer = JaxTracer(recorder)
        traced = tracer.stage_function(function)
    else:
        tracer = TorchTracer(recorder) if any(map(is_tensor, leaves)) else NumpyTracer(recorder)
    try:
        outputs, structure = _run_traced(tracer, traced, arguments)
    except TraceError:
        raise
    except Exception as error:
        # If it also fails untraced, that is its own error.
        call_on_copies(function, arguments)
        if recorder.divergences:
            problem = f"exact arithmetic takes another branch here, and then raises {error!r}"
            raise UnresolvedError(problem, recorder.divergences[-1]) from error
        problem = f"this cannot be traced ({error!r})"
        raise recorder.escape or TraceError(problem, _locate_error(error)) from error
    finally:
        recorder.is_finished = True
        tracer.release_arrays()
    if recorder.escape is not None:
        raise recorder.escape
    results, nodes = [values for values, _ in outputs], tuple(node for _, node in outputs)
    # After a divergence, the untraced run takes another branch and so is no reference.
    escape = None if recorder.divergences else recorder.text_escape
    if escape and not are_equal(results, call_on_copies(function, arguments)):
        raise escape
    return Trace(
        Graph(tuple(recorder.parameters), nodes, tuple(recorder.guards)),
        recorder.inputs,
        results,
        structure,
        recorder.observed or {},
        tuple(recorder.divergences),
        recorder.is_random,
        recorder.has_custom_backward,
        recorder.text_escape,
    )


def _run_traced(
    tracer: Tracer, function: Callable[..., object], arguments: Sequence[Any]
) -> tuple[list[tuple[Any, Node]], Any]:
    names = get_parameter_names(function, [f"x{index}" for index in range(len(arguments))])
    paths = iter(
        path
        for name, x in zip(names, arguments, strict=True)
        for path, _ in list_leaves_with_paths(x, name)
    )

    def wrap_leaf(leaf: object) -> object:
        path = next(paths)
        return tracer.wrap_argument(path, leaf) if tracer.is_data(leaf) else leaf

    wrapped = map_leaves(wrap_leaf, list(arguments))
    with (
        np.errstate(all="ignore"),
        tracer.activate(function),
        intercept_kernels(tracer.replace_kernel),
    ):
        result = call_traced(function, wrapped)
    outputs: list[tuple[Any, Node]] = []

    def unwrap_leaf(leaf: object) -> Any:
        if leaf is None or type(leaf) in (str, bytes):
            return leaf
        outputs.append(tracer.unwrap_result(leaf) or _embed_result(leaf))
        return OutputIndex(len(outputs) - 1)

    return outputs, map_leaves(unwrap_leaf, result)


def _embed_result(value: object) -> tuple[object, Node]:
    """A result that is not traced is a constant, since no value has left the trace."""
    if type(value) in (bool, int, float, np.ndarray) or isinstance(value, np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return value, embed_constant(array, array.dtype.name)
    raise TraceError(
        f"the result has a {type(value).__name__} in it; expected arrays or numbers, alone or in "
        "tuples, lists, dicts or dataclasses"
    )


def _locate_error(error: Exception) -> SourceLocation:
    locations = [
        SourceLocation(frame.f_code.co_filename, line)
        for frame, line in walk_tb(error.__traceback__)
        if not is_library_module(frame.f_globals.get("__name__") or "")
    ]
    return locations[-1] if locations else UNKNOWN_LOCATION
