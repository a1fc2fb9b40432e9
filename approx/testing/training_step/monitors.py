"""Inspect or perturb the result of each ATen operator, in the forward and the backward pass."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from approx.testing.training_step.promotion import is_inexact, widen_dtype
from approx.tracing.torch_calls import OperatorCall, get_operator_name, list_tensors, map_arguments

DISCARDED_BIT_COUNT = 8
ADDITIONS = {"add", "sub", "rsub"}
# These round to exactly 1 or -1 over a range of arguments.
SATURATING = {"exp", "exp2", "sigmoid", "tanh", "erf", "cos", "cosh", "_softmax"}
ARITHMETIC = {
    *ADDITIONS,
    *SATURATING,
    *("mul", "div", "reciprocal", "pow", "sqrt", "rsqrt", "log", "log2", "log1p", "expm1", "sin"),
    *("lgamma", "digamma", "polygamma", "softplus", "_log_softmax", "logsumexp", "sum", "mean"),
    *("cumsum", "prod", "var", "std", "linalg_vector_norm", "dot", "mv", "mm", "bmm", "addmm"),
    "convolution",
}


@cache
def get_epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


class PrecisionTracker:
    """Tracks the least precise dtype in the computation of each storage.

    A low-precision value that the loss does not use, such as a metric, must not loosen `rtol`.
    """

    def __init__(self) -> None:
        self.dtypes: dict[int, torch.dtype] = {}
        self.cast_dtypes: dict[int, list[torch.dtype]] = {}

    def get_rounding_dtype(self, parameter: Tensor) -> torch.dtype:
        """Return the least precise dtype in which the run stored `parameter`."""
        is_strided = parameter.layout == torch.strided
        casts = self.cast_dtypes.get(parameter.untyped_storage()._cdata, []) if is_strided else []
        return max([parameter.dtype, *casts], key=get_epsilon)

    def get_lowest_dtype(self, tensors: Iterable[Tensor]) -> torch.dtype:
        dtypes = [torch.float64]
        for tensor in tensors:
            if is_inexact(tensor.dtype):
                dtypes.append(tensor.dtype.to_real())
                if tensor.layout == torch.strided:
                    dtypes.append(self.dtypes.get(tensor.untyped_storage()._cdata, torch.float64))
        return max(dtypes, key=get_epsilon)

    def propagate_dtype(self, call: OperatorCall, outputs: Any) -> None:
        operator, args, _ = call
        is_cast = operator is torch.ops.aten._to_copy.default and is_inexact(outputs.dtype)
        if is_cast and args[0].layout == torch.strided:
            self.cast_dtypes.setdefault(args[0].untyped_storage()._cdata, []).append(outputs.dtype)
        dtype = self.get_lowest_dtype(list_tensors(args))
        for tensor in list_tensors(outputs):
            if tensor.layout == torch.strided:
                self.dtypes[tensor.untyped_storage()._cdata] = dtype


def find_narrow_dtype(operator: OpOverload, outputs: object) -> torch.dtype | None:
    """Return the dtype of an output that a float64 run rounded to less, or None."""
    if operator.is_view or "empty" in get_operator_name(operator):
        return None
    for tensor in list_tensors(outputs):
        # Autograd converts the gradient of a custom function to its float32 parameter's dtype.
        is_gradient_cast = (
            operator is torch.ops.aten._to_copy.default
            and tensor.dtype == torch.float32
            and torch._C._current_autograd_node() is not None
        )
        if widen_dtype(tensor.dtype, torch.float64) != tensor.dtype and not is_gradient_cast:
            return tensor.dtype
    return None


def perturb_output(call: OperatorCall, output: object) -> None:
    """Amplify the rounding error of a float64 `output`, in place.

    Truncating the significand keeps exact values, such as masks and indices, and keeps ties. It
    would miss a result that absorbed an operand or saturated, so those move by one more unit.
    """
    name, args = get_operator_name(call.operator), call.args
    if not (
        call.name in ARITHMETIC
        and isinstance(output, Tensor)
        and output.dtype == torch.float64
        and output.layout == torch.strided
    ):
        return
    is_rounded = None
    if name in ADDITIONS:
        first, second = args[:2]
        magnitude = output.abs()
        is_rounded = (magnitude == abs(first * 1.0)) | (magnitude == abs(second * 1.0))
        is_rounded &= (first != 0) & (second != 0)
    elif name in SATURATING:
        is_rounded = (output.abs() == 1) & (args[0] != 0)
    bits = output.view(torch.int64)
    if is_rounded is not None and is_rounded.any():
        bits -= (is_rounded & output.isfinite() & (output != 0)).long()
    bits &= -1 << DISCARDED_BIT_COUNT


def classify_exceptions(call: OperatorCall, output: object) -> list[str]:
    """Name the floating-point exceptions that `call` raised, not those that it propagated."""
    operator, args, _ = call
    if (
        not isinstance(output, Tensor)
        or not output.is_floating_point()
        or output.layout != torch.strided
        or operator.is_view
        or "empty" in get_operator_name(operator)
    ):
        return []
    inputs = [t for t in list_tensors(args) if is_inexact(t.dtype) and t.layout == torch.strided]
    kinds = []
    if output.isnan().any() and not any(tensor.isnan().any() for tensor in inputs):
        kinds.append("NaN")
    is_zero, is_infinite = output == 0, output.isinf()
    if operator._schema.is_mutable or not (is_zero | is_infinite).any():
        return kinds
    widen = partial(widen_dtype, minimum=torch.float64)
    wide_call = call.convert_tensors(lambda x: x.to(widen(x.dtype)))
    expected = OperatorCall(*map_arguments(torch.dtype, widen, wide_call)).execute()
    if (is_infinite & expected.isfinite()).any():
        kinds.append("overflow")
    elif is_infinite.any() and inputs and all(tensor.isfinite().all() for tensor in inputs):
        kinds.append("division by zero")
    if (is_zero & (expected != 0) & (expected.abs() < torch.finfo(output.dtype).tiny)).any():
        kinds.append("underflow to zero")
    return kinds
