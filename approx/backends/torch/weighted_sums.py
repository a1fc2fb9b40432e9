"""A weighted sum of a call's results on a labelled CPU batch, as one node of autograd's graph.

On a training batch, the general route spends several times as long in Python as in the kernels.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from approx.backends.calls import Call
from approx.backends.simd import arrays
from approx.backends.simd.kernels import Matrices, compile_gradient_kernel, compile_value_kernel
from approx.backends.torch import derivatives, devices
from approx.backends.trace_hook import trace_hook


class BatchKernels:
    """The kernels for one call, dtype and tile width. Each is compiled on first use."""

    def __init__(self, call: Call, dtype: np.dtype[Any], row_wise: bool) -> None:
        self.job = devices.Job(call, float(np.finfo(dtype).max), 1)
        self._layout = arrays.choose_layout(call, dtype, 3, row_wise)

    @cached_property
    def value_kernel(self) -> Callable[[Matrices], bool]:
        return compile_value_kernel(self.job.call, self._layout).entry_point

    @cached_property
    def gradient_kernel(self) -> Callable[[Matrices], bool]:
        layout = self._layout._replace(matrices=4)
        return compile_gradient_kernel(
            self.job.call, 0, self.job.gradient_limit, layout
        ).entry_point


_get_kernels = cache(BatchKernels)


class WeightedSumFunction(torch.autograd.Function):
    """If a kernel flags a row, the general route redoes it in float64 or raises its error."""

    @staticmethod
    def forward(ctx: Any, call: Call, factors: Sequence[float], *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(tensors[0])
        ctx.values = values = tensors[0].numpy()
        dtype, row_count = values.dtype, len(values)
        ctx.kernels = kernels = _get_kernels(call, dtype, arrays.is_row_wise(values))
        ctx.labels = labels = tensors[1].numpy().astype(dtype)[:, None]
        ctx.factors = np.array(factors, dtype)
        results = np.empty((len(factors), row_count), dtype)
        if kernels.value_kernel((values, labels, results.T)):
            results = arrays.compute_values(call, (values, labels), 1)
        return torch.from_numpy(ctx.factors.dot(results))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (values,), (weights,) = ctx.saved_tensors, upstream
        if not torch.is_grad_enabled() and derivatives.is_untransformed(weights):
            gradient = np.empty(ctx.values.shape, ctx.values.dtype)
            matrices = ctx.values, ctx.labels, (ctx.factors[:, None] * weights.numpy()).T, gradient
            if not ctx.kernels.gradient_kernel(matrices):
                return None, None, torch.from_numpy(gradient), None
        labels, factors = torch.from_numpy(ctx.labels), torch.from_numpy(ctx.factors)
        tensors = values, labels, weights[:, None] * factors
        return None, None, derivatives.compute_gradient(ctx.kernels.job, 0, *tensors), None


def evaluate_small_batch(
    call: Call, factors: Sequence[float], values: Tensor, labels: Any
) -> Tensor | None:
    """Σ factor · result for each row of a small matrix, and None for any other input."""
    is_supported = (
        derivatives.is_untransformed(values)
        and not trace_hook.handler
        and type(values) is type(labels) is Tensor
        and values.dtype in (torch.float32, torch.float64)
        and labels.dtype is torch.int64
        and labels.is_cpu
        and len(shape := values.shape) == 2
        and labels.shape == shape[:1]
        and shape[1] > 1
        and 0 < values.numel() < arrays.MIN_ELEMENTS_PER_WORKER
        and devices.uses_cpu_kernels(values)
    )
    if not is_supported:
        return None
    return WeightedSumFunction.apply(call, factors, values, labels)
