"""The link to autograd and `torch.func`: reverse and forward mode, to second order, and `vmap`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
lazy from torch._functorch.autograd_function import VmapInfo

from approx.backends.torch import devices
from approx.backends.torch.devices import Job


class ValueFunction(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        job, *inputs = arguments
        return tuple(devices.compute_values(job, inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: object) -> None:
        ctx.job = inputs[0]
        _save_tensors(ctx, inputs[1:])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        used = {index: weight for index, weight in enumerate(upstream) if weight is not None}
        if not used:
            return (None,) * len(ctx.needs_input_grad)
        job, (first, *others) = ctx.job.select_results(used), used.values()
        weights = torch.stack([first, *others], -1) if others else first[..., None]
        needs = enumerate(ctx.needs_input_grad[1:])
        return None, *(
            compute_gradient(job, input_index, *ctx.saved_tensors, weights) if is_needed else None
            for input_index, is_needed in needs
        )

    @staticmethod
    def jvp(ctx: Any, _job: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(_compute_value_tangents(ctx.job, ctx.saved_tensors, dict(enumerate(tangents))))

    @staticmethod
    def vmap(
        info: VmapInfo, dims: Sequence[int | None], job: Job, *inputs: Tensor
    ) -> tuple[tuple[Tensor, ...], int]:
        return compute_values(job, *_move_batch_axis_first(info.batch_size, dims[1:], inputs)), 0


class EagerValueFunction(ValueFunction):
    """Outside `torch.func`. With a `setup_context`, torch inspects the signature in every call."""

    setup_context = staticmethod(torch.autograd.Function.setup_context)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        ctx, *inputs = arguments
        ValueFunction.setup_context(ctx, inputs, None)
        return ValueFunction.forward(*inputs)


class GradientFunction(torch.autograd.Function):
    """Second derivatives are symmetric, so forward mode serves for both of their directions."""

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        job, input_index, *tensors = arguments
        return devices.compute_gradient(job, input_index, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: object) -> None:
        ctx.job, ctx.input_index = inputs[:2]
        _save_tensors(ctx, inputs[2:])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        tensors, direction = ctx.saved_tensors, {ctx.input_index: upstream[0]}
        *needs, needs_weights = ctx.needs_input_grad[2:]
        input_gradients = [
            _compute_gradient_tangent(ctx.job, input_index, tensors, direction)
            if is_needed
            else None
            for input_index, is_needed in enumerate(needs)
        ]
        weight_gradient = (
            torch.stack(_compute_value_tangents(ctx.job, tensors[:-1], direction), -1)
            if needs_weights
            else None
        )
        return None, None, *input_gradients, weight_gradient

    @staticmethod
    def jvp(ctx: Any, _job: None, _input_index: None, *tangents: Tensor | None) -> Tensor:
        direction = {
            index: tangent for index, tangent in enumerate(tangents) if tangent is not None
        }
        return _compute_gradient_tangent(ctx.job, ctx.input_index, ctx.saved_tensors, direction)

    @staticmethod
    def vmap(
        info: VmapInfo, dims: Sequence[int | None], job: Job, input_index: int, *tensors: Tensor
    ) -> tuple[Tensor, int]:
        return compute_gradient(
            job, input_index, *_move_batch_axis_first(info.batch_size, dims[2:], tensors)
        ), 0


def compute_values(job: Job, *inputs: Tensor) -> tuple[Tensor, ...]:
    if torch._C._are_functorch_transforms_active():
        if _is_forward_mode_nested():
            return devices.compute_traceable_values(job, *inputs)
        return ValueFunction.apply(job, *inputs)
    return EagerValueFunction.apply(job, *inputs)


def compute_gradient(job: Job, input_index: int, *tensors: Tensor) -> Tensor:
    if _is_forward_mode_nested() or torch._C._functorch.is_legacy_batchedtensor(tensors[-1]):
        return devices.compute_traceable_gradient(job, input_index, *tensors)
    if is_untracked(*tensors):
        return devices.compute_gradient(job, input_index, tensors)
    return GradientFunction.apply(job, input_index, *tensors)


def _is_forward_mode_nested() -> bool:
    """An outer forward mode cannot see a function's own rule for an inner one, and gives 0."""
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return (
        sum(transform.key() == torch._C._functorch.TransformType.Jvp for transform in transforms)
        > 1
    )


def has_values(tensor: Tensor) -> bool:
    """Whether the values of `tensor` can be read, which they cannot under a transform."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or tensor.is_meta
    )


def is_untracked(*tensors: Tensor) -> bool:
    """Whether neither autograd nor a transform records operations on `tensors`."""
    return is_untransformed(tensors[0]) and not (
        torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    )


def is_untransformed(tensor: Tensor) -> bool:
    """Whether nothing but autograd's reverse mode can be recording its operations."""
    return has_values(tensor) and not (
        torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def _save_tensors(ctx: Any, tensors: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)


def _compute_value_tangents(
    job: Job, inputs: Sequence[Tensor], direction: Mapping[int, Tensor | None]
) -> list[Tensor]:
    """Return the directional derivative of each result. `direction` maps input indices."""
    ones = torch.ones_like(inputs[0][..., :1])
    tangents = [
        (input_index, tangent)
        for input_index, tangent in direction.items()
        if tangent is not None and input_index < max(len(job.call.family.gradients), 1)
    ]
    return [
        sum(
            (
                (
                    compute_gradient(job.select_results([n]), input_index, *inputs, ones) * tangent
                ).sum(-1)
                for input_index, tangent in tangents
            ),
            0 * ones[..., 0],
        )
        for n in range(len(job.call.options))
    ]


def _compute_gradient_tangent(
    job: Job, input_index: int, tensors: Sequence[Tensor], direction: dict[int, Tensor]
) -> Tensor:
    """Return the directional derivative of a gradient, by the inputs and the weights."""

    def compute_gradient_at(*primals: Tensor) -> Tensor:
        arguments = dict(enumerate(tensors)) | dict(zip(direction, primals, strict=True))
        return devices.compute_traceable_gradient(job, input_index, *arguments.values())

    primals = tuple(tensors[index].contiguous() for index in direction)
    return torch.func.jvp(compute_gradient_at, primals, tuple(direction.values()))[1]


def _move_batch_axis_first(
    size: int, dims: Sequence[int | None], tensors: Sequence[Tensor]
) -> list[Tensor]:
    return [
        x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip(tensors, dims, strict=True)
    ]
