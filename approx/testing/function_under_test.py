"""A user's function, called so that its results and gradients are a flat list of arrays."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
lazy import jax.numpy as jnp
lazy import torch

from approx.backends.conversion import copy_to_host, is_jax_array, is_tensor
from approx.backends.validation import Floats
from approx.graph.dtypes import is_float_dtype
from approx.graph.nodes import Graph, RealArray, Shape, make_constant
from approx.interpreters.derivatives import pull_back
from approx.testing.inputs.space import Sample
from approx.tracing.cache import resolve_trace
from approx.tracing.containers import Container
from approx.tracing.jax_arrays import evaluate_with_gradients
from approx.tracing.structures import list_leaves_with_paths
from approx.tracing.trace import Trace, call_on_copies, trace_function

COTANGENT_CYCLE = (-1.25, 1.0, 0.25, 0.75, -1.0, 0.5, -0.75, 0.375, -0.25, 0.875, 0.625)
"""Unequal, since results that sum to 1 have a sum with no gradient. The first is below -1, so
that a backward pass that ignores or clips its incoming gradient fails for a scalar loss too."""
_gradient_graphs: weakref.WeakKeyDictionary[Graph, Graph] = weakref.WeakKeyDictionary()


def make_cotangent(shape: Shape, output_index: int) -> Floats:
    """The weights of an output's elements in the sum whose gradient is checked."""
    return np.resize(np.roll(COTANGENT_CYCLE, -output_index), shape)


def append_gradients(graph: Graph) -> Graph:
    """The outputs, and then the true gradient of their weighted sum for each float parameter."""
    cotangents = [make_constant(make_cotangent(x.shape, n)) for n, x in enumerate(graph.outputs)]
    variables = [x for x in graph.parameters if is_float_dtype(x.dtype)]
    return graph.with_outputs([*graph.outputs, *pull_back(graph.outputs, cotangents, variables)])


def list_results(result: object) -> list[tuple[str, Any]]:
    """Each array in a result, after the Python suffix that selects it, with dict keys sorted."""
    if type(result) is list and result and all(np.ndim(x) == 0 for x in result):
        if is_tensor(result[0]):
            return [("", torch.stack(result))]
        if is_jax_array(result[0]):
            return [("", jnp.stack(result))]
        if all(hasattr(x, "__float__") for x in result):
            return [("", np.array(result))]
    leaves = [x for x in list_leaves_with_paths(result) if not isinstance(x[1], str | None)]
    return sorted(leaves, key=lambda leaf: leaf[0]) if isinstance(result, dict) else leaves


def get_function_name(function: Callable[..., object]) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__name__", None) or type(function).__name__


@dataclass(frozen=True)
class FunctionUnderTest:
    """With `gradient`, the gradient for each float argument follows the results."""

    function: Callable[..., object]
    container: Container
    gradient: bool = False
    runs_backward: bool = True
    dtypes: tuple[str | None, ...] = ()
    """For each argument, a dtype in place of the container's."""

    def __call__(self, *arguments: Any) -> list[Any]:
        if not self.gradient:
            return [leaf for _, leaf in list_results(self.function(*arguments))]
        if self.container.library == "jax":
            forward = replace(self, gradient=False)
            if not self.runs_backward:
                return forward(*arguments)
            return evaluate_with_gradients(forward, arguments, make_cotangent)
        with torch.enable_grad():
            # Copies, since the function may write into its arguments.
            results = replace(self, gradient=False)(*(x.clone() for x in arguments))
            if not self.runs_backward:
                return results
            variables = [x for x in arguments if x.requires_grad]
            pairs = [
                (x, torch.tensor(make_cotangent(x.shape, index), dtype=x.dtype, device=x.device))
                for index, x in enumerate(results)
                if is_tensor(x) and x.requires_grad
            ]
            if not pairs:
                raise ValueError(
                    "no result of fn has a gradient; expected a tensor with requires_grad=True"
                )
            outputs, cotangents = zip(*pairs, strict=True)
            return [
                *results,
                *torch.autograd.grad(outputs, variables, cotangents, materialize_grads=True),
            ]

    def get_container(self, argument_index: int) -> Container:
        return self.container.with_dtype(self.dtypes[argument_index] if self.dtypes else None)

    def convert(self, sample: Sample) -> list[Any]:
        arguments = [self.get_container(index).convert(x) for index, x in enumerate(sample)]
        is_tracked = self.gradient and self.container.is_torch
        return [x.requires_grad_(x.is_floating_point()) if is_tracked else x for x in arguments]

    def evaluate(self, sample: Sample) -> list[Floats]:
        """Run it untraced."""
        return convert_to_floats(call_on_copies(self, self.convert(sample)))

    def trace(self, sample: Sample) -> Trace:
        """With `gradient`, the last outputs are what its backward pass computes."""
        return resolve_trace(self, self.convert(sample))

    def trace_with_values(self, sample: Sample) -> Trace:
        """A trace of the floating-point run, with the result of each operation."""
        return trace_function(self, self.convert(sample), observes_values=True)

    def trace_specification(self, sample: Sample) -> Trace:
        """With `gradient`, the last outputs are the true derivatives of its forward pass."""
        if not self.gradient:
            return self.trace(sample)
        trace = replace(self, runs_backward=False).trace(sample)
        if (graph := trace.graph) not in _gradient_graphs:
            _gradient_graphs[graph] = append_gradients(graph)
        return replace(trace, graph=_gradient_graphs[graph])

    def is_rowwise(self, sample: Sample, other_sample: Sample) -> bool:
        """Whether each row has results of its own, which the other rows do not affect."""
        forward = replace(self, gradient=False)
        try:
            results = forward.evaluate(sample)
            if any(x.shape[:1] != sample[0].shape[:1] for x in results):
                return False
            for row in (0, -1):
                mixed = [x.copy() for x in other_sample]
                for mixed_array, x in zip(mixed, sample, strict=True):
                    mixed_array[row] = x[row]
                pairs = zip(results, forward.evaluate(mixed), strict=True)
                if not all(np.array_equal(x[row], y[row], equal_nan=True) for x, y in pairs):
                    return False
            pairs = zip(results, forward.evaluate([x[:1] for x in sample]), strict=True)
            return all(np.allclose(x[0], y.reshape(x.shape[1:]), 0.1, 1e-6, True) for x, y in pairs)
        except Exception:  # noqa: BLE001 - the search reports it
            return False


def convert_to_floats(results: Sequence[object]) -> list[Floats]:
    arrays: list[RealArray] = [np.asarray(copy_to_host(result)) for result in results]
    if not any(x.size for x in arrays) or any(x.dtype.kind not in "biuf" for x in arrays):
        description = ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays) or "nothing"
        raise ValueError(f"the function returned {description}; expected real numbers")
    return [x.astype(np.float64) for x in arrays]
