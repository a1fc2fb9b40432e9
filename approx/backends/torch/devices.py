"""Where a formula runs on tensors: Numba's kernels on the CPU, and tensor code elsewhere."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from approx.backends.calls import Call
from approx.backends.rows import DOUBLE, SINGLE
from approx.backends.simd import arrays
from approx.backends.torch import cuda_kernels, fusion
from approx.backends.torch.tensor_rows import compute_tensor_gradient, compute_tensor_values

SINGLE_DEVICES = frozenset({"mps"})
"""They have no float64, so they compute in float32, and leave to the CPU what that cannot do."""


class Job(NamedTuple):
    """A call, the largest number of the caller's dtype, and the most threads."""

    call: Call
    gradient_limit: float
    workers: int
    may_compile: bool = True

    def select_results(self, results: Collection[int]) -> Job:
        if len(results) == len(self.call.options):
            return self
        options = tuple(self.call.options[index] for index in results)
        return self._replace(call=self.call._replace(options=options))


def uses_cpu_kernels(tensor: Tensor) -> bool:
    has_other_route = "cpu" in SINGLE_DEVICES or "cpu" in fusion.FUSED_DEVICES
    return tensor.is_cpu and not (has_other_route or cuda_kernels.is_enabled([tensor]))


def compute_values(job: Job, inputs: Sequence[Tensor]) -> list[Tensor]:
    """One new tensor for each result."""
    if cuda_kernels.is_enabled(inputs):
        return cuda_kernels.compute_values(job.call, inputs)
    if (
        results := _on_device(compute_tensor_values, (job.call,), inputs, job.may_compile)
    ) is not None:
        return [
            result.clone(memory_format=torch.contiguous_format) for result in results.unbind(-1)
        ]
    stacked = arrays.compute_values(job.call, [x.numpy(force=True) for x in inputs], job.workers)
    return [_convert_like(stacked[n, ...], inputs[0]) for n in range(len(stacked))]


def compute_gradient(job: Job, input_index: int, tensors: Sequence[Tensor]) -> Tensor:
    """The gradient with respect to one input. The last tensor has the results' weights."""
    if not job.call.family.gradients:
        return compute_traceable_gradient(job, input_index, *tensors)
    fixed = job.call, input_index, job.gradient_limit
    if cuda_kernels.is_enabled(tensors):
        return cuda_kernels.compute_gradient(*fixed, tensors)
    if (
        results := _on_device(compute_tensor_gradient, fixed, tensors, job.may_compile)
    ) is not None:
        return results
    gradient = arrays.compute_gradient(*fixed, [x.numpy(force=True) for x in tensors], job.workers)
    return _convert_like(gradient, tensors[0])


def compute_traceable_values(job: Job, *inputs: Tensor) -> tuple[Tensor, ...]:
    """In plain tensor operations, which any transform can follow. An invalid row gives NaN."""
    return _mask_invalid_rows(*compute_tensor_values(job.call, DOUBLE, *inputs)).unbind(-1)


def compute_traceable_gradient(job: Job, input_index: int, *tensors: Tensor) -> Tensor:
    """The same in plain tensor operations, which torch can differentiate again."""
    device = tensors[0].device
    if device.type in SINGLE_DEVICES:
        tensors = tuple(x.cpu() for x in tensors)
    if job.call.family.gradients:
        return _mask_invalid_rows(
            *compute_tensor_gradient(job.call, input_index, job.gradient_limit, DOUBLE, *tensors)
        ).to(device)
    pull_back = torch.func.vjp(
        lambda x: _mask_invalid_rows(*compute_tensor_values(job.call, DOUBLE, x)), tensors[0]
    )[1]
    return pull_back(tensors[-1])[0].contiguous().to(device)


def _mask_invalid_rows(valid: Tensor, results: Tensor) -> Tensor:
    """Multiplies by NaN, since selecting NaN would leave every derivative of the row at 0."""
    return results * torch.where(valid[..., None], 1.0, math.nan).to(results.dtype)


def _convert_like(array: Any, tensor: Tensor) -> Tensor:
    result = torch.from_numpy(array)
    return result if tensor.is_cpu else result.to(tensor.device)


def _on_device(
    function: Callable[..., Any],
    fixed: tuple[Any, ...],
    tensors: Sequence[Tensor],
    may_compile: bool,
) -> Tensor | None:
    """None if the CPU must do it, as it must to explain an invalid row."""
    first = tensors[0]
    if first.device.type in SINGLE_DEVICES and first.dtype == torch.float32:
        if not fixed[0].family.supports_float32:
            return None
        valid, results = function(*fixed, SINGLE, *tensors)
        return results if valid.all() else None
    if not fusion.is_fused(first):
        return None
    rows = [x.reshape(-1, x.shape[-1]) for x in tensors]
    is_capturing = first.is_cuda and torch.cuda.is_current_stream_capturing()
    if may_compile and not is_capturing:
        valid, results = fusion.fused(function, (*fixed, DOUBLE), *rows)
    else:
        valid, results = function(*fixed, DOUBLE, *rows)
    # A gradient's rows have been checked. A CUDA graph cannot ask the device, so it gives NaN.
    if function is compute_tensor_values and is_capturing:
        results = results.where(valid[:, None], math.nan)
    elif function is compute_tensor_values and not valid.all():
        return None
    return results.view(*first.shape[:-1], results.shape[-1])


def convert_to_float64(tensor: Tensor) -> Tensor:
    """On its own device, or on the CPU if that has no float64, as Apple's MPS has not."""
    try:
        return tensor.double()
    except TypeError:
        return tensor.cpu().double()
