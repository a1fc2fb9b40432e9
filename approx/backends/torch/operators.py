"""The formulas as torch operators, which `torch.compile` and `torch.export` keep whole."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from approx.backends.calls import Call
from approx.backends.torch import devices
from approx.backends.torch.devices import Job


def serialize_job(job: Job) -> tuple[str, float, int]:
    """Convert `job` to the argument types that an operator accepts."""
    return (
        ",".join([job.call.family_name, job.call.head, *job.call.options]),
        job.gradient_limit,
        job.workers,
    )


def _deserialize_job(call: str, gradient_limit: float, workers: int) -> Job:
    family, head, *options = call.split(",")
    return Job(Call(family, tuple(options), head), gradient_limit, workers)


@torch.library.custom_op("evibald::values", mutates_args=())
def compute_values(
    inputs: list[Tensor], call: str, gradient_limit: float, workers: int
) -> list[Tensor]:
    if forward_ad._current_level >= 0:
        # torch would take the derivative to be 0.
        raise RuntimeError("an exported program of evibald has no forward mode")
    return devices.compute_values(_deserialize_job(call, gradient_limit, workers), inputs)


@torch.library.custom_op("evibald::slopes", mutates_args=())
def compute_gradient(
    tensors: list[Tensor], input_index: int, call: str, gradient_limit: float, workers: int
) -> Tensor:
    return devices.compute_gradient(
        _deserialize_job(call, gradient_limit, workers), input_index, tensors
    )


@compute_values.register_fake
def _infer_value_shapes(inputs: list[Tensor], *job: *tuple[str, float, int]) -> list[Tensor]:
    return [inputs[0].new_empty(inputs[0].shape[:-1]) for _ in _deserialize_job(*job).call.options]


@compute_gradient.register_fake
def _infer_gradient_shape(tensors: list[Tensor], *_: object) -> Tensor:
    return tensors[0].new_empty(tensors[0].shape)


def _save_tensors(ctx: Any, inputs: Any, output: object) -> None:
    tensors, *ctx.job = inputs
    ctx.save_for_backward(*tensors)
    ctx.needs = [tensor.requires_grad for tensor in tensors]


def _compute_backward(
    ctx: Any, upstream: list[Tensor]
) -> tuple[list[Tensor | None], None, None, None]:
    tensors = [*ctx.saved_tensors, torch.stack(upstream, -1)]
    gradients = [
        compute_gradient(tensors, input_index, *ctx.job) if is_needed else None
        for input_index, is_needed in enumerate(ctx.needs)
    ]
    return gradients, None, None, None


compute_values.register_autograd(_compute_backward, setup_context=_save_tensors)
