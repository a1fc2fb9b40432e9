"""Align the branches of ReLU and max pooling with the reference, where rounding decides them.

The derivative of these layers jumps, so an activation within rounding error of the jump changes
the gradient by its whole contribution. Both one-sided derivatives are valid there.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from approx.tracing.torch_calls import OperatorCall

aten = torch.ops.aten
ACTIVATION_INDEX = 1
# For each backward operator, the index of the argument that selects the branch.
SELECTOR_INDICES = {
    aten.threshold_backward.default: ACTIVATION_INDEX,
    aten.leaky_relu_backward.default: ACTIVATION_INDEX,
    aten.hardtanh_backward.default: ACTIVATION_INDEX,
    aten.max_pool2d_with_indices_backward.default: 7,
}


class Branch(NamedTuple):
    operator: OpOverload
    selector: Tensor


def record_branch(call: OperatorCall) -> Branch:
    return Branch(call.operator, call.args[SELECTOR_INDICES[call.operator]].detach())


def align_branch(branch: Branch | None, call: OperatorCall, rtol: float) -> OperatorCall:
    """Return `call` with the selector of `branch`, where the two activations are close.

    Close means within `rtol` times the median nonzero activation, which outliers cannot inflate.
    """
    (operator, args, _), index = call, SELECTOR_INDICES[call.operator]
    actual, activations = args[index], args[ACTIVATION_INDEX]
    if branch is None or branch.operator is not operator or branch.selector.shape != actual.shape:
        return call
    if index == ACTIVATION_INDEX:
        values, expected_values = actual, branch.selector
    else:
        values, expected_values = (
            activations.flatten(-2).gather(-1, indices.flatten(-2)).view(indices.shape)
            for indices in (actual, branch.selector)
        )
    tolerance = rtol * expected_values[expected_values != 0].abs().median()
    is_close = (values - expected_values).abs() <= tolerance
    selector = torch.where(is_close, branch.selector.to(actual.dtype), actual)
    return call._replace(args=[*args[:index], selector, *args[index + 1 :]])
