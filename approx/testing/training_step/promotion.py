"""Policies that choose the dtype of each torch call: as written, promoted by line, or float64."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from approx.testing.training_step.locations import SourceLine
from approx.tracing.torch_calls import list_tensors, map_arguments

CAST_METHODS = {"float", "half", "bfloat16"}
# These round nothing, so they accept any dtype and are never culprits.
EXACT_OPERATIONS = {
    *("__get__", "__set__", "__getitem__", "__len__", "__iter__", "__repr__", "__format__"),
    *("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "item", "tolist"),
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("expand_as", "transpose", "permute", "t", "chunk", "split", "unbind", "narrow", "select"),
    *("contiguous", "clone", "detach", "requires_grad_", "register_hook", "retain_grad"),
}
IN_PLACE_OPERATORS = {
    "__setitem__",
    *(f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")),
}


class TorchCall(NamedTuple):
    function: Callable[..., object]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    source_line: SourceLine
    module_name: str | None

    @property
    def name(self) -> str:
        name = getattr(self.function, "__name__", "")
        is_dtype = name == "__get__" and self.function == Tensor.dtype.__get__  # type: ignore[attr-defined]
        return "dtype" if is_dtype else name

    @property
    def is_in_place(self) -> bool:
        has_suffix = self.name.endswith("_") and not self.name.endswith("__")
        return has_suffix or self.name in IN_PLACE_OPERATORS or bool(self.kwargs.get("inplace"))

    def execute(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def convert_tensors(self, convert: Callable[[Tensor], Tensor]) -> TorchCall:
        args, kwargs = map_arguments(Tensor, convert, (self.args, self.kwargs))
        return self._replace(args=args, kwargs=kwargs)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


@cache
def widen_dtype(dtype: torch.dtype, minimum: torch.dtype) -> torch.dtype:
    """Return `dtype` with at least the precision of `minimum`. Integer dtypes are unchanged."""
    if not is_inexact(dtype) or dtype.to_real().itemsize >= minimum.itemsize:
        return dtype
    return minimum.to_complex() if dtype.is_complex else minimum


def execute_promoted(call: TorchCall, dtype: torch.dtype) -> object:
    """Execute `call` with its casts, its `dtype` arguments and the default dtype widened."""
    if call.name in CAST_METHODS:
        return call.args[0].to(dtype)
    args, kwargs = map_arguments(
        torch.dtype, lambda requested: widen_dtype(requested, dtype), (call.args, call.kwargs)
    )
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(widen_dtype(default_dtype, dtype))
    try:
        with torch._C._DisableAutocast():
            return call.function(*args, **kwargs)
    finally:
        torch.set_default_dtype(default_dtype)


@dataclass
class DtypeRecorder:
    """Executes each call as written, and records its line, its module and its dtypes."""

    argument_dtypes: dict[tuple[SourceLine, str], list[list[torch.dtype]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    module_names: dict[SourceLine, dict[str | None, None]] = field(default_factory=dict)
    arithmetic_lines: set[SourceLine] = field(default_factory=set)
    conversions: set[tuple[SourceLine, str]] = field(default_factory=set)

    def __call__(self, call: TorchCall) -> Any:
        if call.name in EXACT_OPERATIONS:
            return call.execute()
        dtypes = [tensor.dtype for tensor in list_tensors((call.args, call.kwargs))]
        self.argument_dtypes[call.source_line, call.name].append(dtypes)
        result = call.execute()
        outputs = [tensor for tensor in list_tensors(result) if is_inexact(tensor.dtype)]
        if outputs or any(map(is_inexact, dtypes)):
            self.module_names.setdefault(call.source_line, {})[call.module_name] = None
        if outputs:
            self.arithmetic_lines.add(call.source_line)
            if dtypes and outputs[0].dtype != dtypes[0]:
                self.conversions.add((call.source_line, call.name))
        return result

    def restore_aliasing(self, call: TorchCall, promoted: TorchCall, result: object) -> object:
        """Make a promoted call that returned its argument alias as the original call does.

        `batch = batch.to(device)` must not rebind the caller's variable to a wider copy, and
        `x.float().mul_(2)` must not write to `x` if the cast made a copy as written.
        """
        if not (isinstance(result, Tensor) and call.args and result is promoted.args[0]):
            return result
        is_conversion = (call.source_line, call.name) in self.conversions
        return result.clone() if is_conversion else call.args[0]


class LinePromotion:
    """Executes `lines` in at least `dtype`, and every other line in its recorded dtypes."""

    def __init__(
        self, recorder: DtypeRecorder, lines: Collection[SourceLine], dtype: torch.dtype
    ) -> None:
        self.recorder, self.lines, self.dtype = recorder, lines, dtype
        self.call_counts: Counter[tuple[SourceLine, str]] = Counter()

    def __call__(self, call: TorchCall) -> Any:
        if call.name in EXACT_OPERATIONS:
            return call.execute()
        tensors = list_tensors((call.args, call.kwargs))
        dtypes = [tensor.dtype for tensor in tensors]
        is_promoted = call.source_line in self.lines
        if is_promoted:
            dtypes = [widen_dtype(dtype, self.dtype) for dtype in dtypes]
        else:
            dtypes = self._get_recorded_dtypes(call, dtypes)
        if call.name == "dtype":
            return dtypes[0]
        targets = list_tensors(call.kwargs.get("out")) or tensors[: call.is_in_place]
        dtypes_by_id = dict(zip(map(id, tensors), dtypes, strict=True))
        if targets and dtypes_by_id[id(targets[0])] != targets[0].dtype:
            # Converting the target would write to a copy, so the operands follow the target.
            dtypes_by_id = {id(t): targets[0].dtype for t in tensors if is_inexact(t.dtype)}
        converted = call.convert_tensors(lambda tensor: tensor.to(dtypes_by_id.get(id(tensor))))
        if not is_promoted:
            return converted.execute()
        result = execute_promoted(converted, self.dtype)
        return self.recorder.restore_aliasing(call, converted, result)

    def _get_recorded_dtypes(self, call: TorchCall, actual: list[torch.dtype]) -> list[torch.dtype]:
        key = (call.source_line, call.name)
        # Promotion can change the control flow, and with it the number of calls on a line.
        history = self.recorder.argument_dtypes.get(key, [actual])
        recorded = history[min(self.call_counts[key], len(history) - 1)]
        self.call_counts[key] += 1
        is_match = list(map(is_inexact, recorded)) == list(map(is_inexact, actual))
        return recorded if is_match else actual


type ParameterCopy = tuple[Tensor, Tensor]


def copy_parameters(model: torch.nn.Module) -> list[ParameterCopy]:
    """Each float64 copy is a leaf, so its gradient is not rounded to the parameter's dtype."""
    return [
        (x, x.detach().to(widen_dtype(x.dtype, torch.float64)).requires_grad_(x.requires_grad))
        for x in model.parameters()
        if is_inexact(x.dtype)
    ]


class Float64Promotion:
    """Executes every call in float64.

    Each narrower tensor has one float64 copy for the whole run, so in-place updates persist.
    `parameters` pairs each parameter with its copy, which several runs can share.
    """

    def __init__(self, recorder: DtypeRecorder, parameters: Iterable[ParameterCopy]) -> None:
        self.recorder, self.parameters = recorder, list(parameters)
        # Holding the original keeps its `id` from being reused.
        self.copies = {id(pair[0]): pair for pair in self.parameters}

    def get_copy(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.copies:
            dtype = widen_dtype(tensor.dtype, torch.float64)
            if dtype == tensor.dtype:
                return tensor
            with torch.enable_grad():
                self.copies[id(tensor)] = (tensor, tensor.to(dtype))
        return self.copies[id(tensor)][1]

    def __call__(self, call: TorchCall) -> Any:
        if call.name == "view" and any(isinstance(value, torch.dtype) for value in call.args):
            raise TypeError(f"view({call.args[1]}) reinterprets bits, and has no float64 form")
        promoted = call.convert_tensors(self.get_copy)
        result = execute_promoted(promoted, torch.float64)
        return self.recorder.restore_aliasing(call, promoted, result)
