"""The class that a tensor has while a trace runs.

The dispatch mode sees neither other threads nor the methods that hand a tensor's memory to Python.
This class sees both.
"""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from approx.tracing.numpy_array import TracedArray

if TYPE_CHECKING:
    from approx.tracing.torch_memory import TensorMemory

COPYING_METHODS = ("tolist", "item", "__float__", "__complex__")
MEMORY_METHODS = (
    *("numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage"),
    *("__reduce_ex__", "apply_", "map_", "map2_"),
)


class TracedTensor(Tensor):
    tracer: TensorMemory

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        first = args[0] if args and type(args[0]) is cls else None
        if first is None or first.tracer.thread_id != threading.get_ident():
            for tensor in tree_leaves((args, kwargs)):
                if type(tensor) is cls and tensor.tracer.thread_id != threading.get_ident():
                    tensor.tracer.export(tensor, "another thread", exposes_memory=True)
        elif (name := getattr(func, "__name__", "")) in EXPORTS and func is getattr(Tensor, name):
            return EXPORTS[name](*args, **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    def __bool__(self) -> bool:
        return bool(self.ne(0).item())

    def __int__(self) -> int:
        return int(self.long().item())

    def as_subclass(self, cls: Any) -> Any:
        if cls is Tensor:
            return self.view_as(self)
        return self.tracer.export(self, "as_subclass()", exposes_memory=True).as_subclass(cls)

    def new_tensor(self, data: object, *args: Any, **options: Any) -> Tensor:
        if self.tracer.bridge and type(data) is TracedArray:
            return torch.tensor(data, dtype=options.get("dtype", self.dtype), device=self.device)
        return super().new_tensor(data, *args, **options)

    def __deepcopy__(self, _memo: object) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: str | None = None) -> str:  # type: ignore[override]
        return self.tracer.format_tensor(self, repr)

    def __format__(self, specification: str) -> str:
        return self.tracer.format_tensor(self, lambda x: format(x, specification))


def get_untraced_alias(tensor: Tensor) -> Tensor:
    """Call it while the trace is paused."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def _define_export(name: str) -> Callable[..., object]:
    def method(tensor: TracedTensor, *args: object, **options: object) -> Any:
        if name == "numpy" and (array := tensor.tracer.bridge_tensor(tensor)) is not None:
            return array
        values = tensor.tracer.export(tensor, f"{name.strip('_')}()", name in MEMORY_METHODS)
        with tensor.tracer.recorder.pause():
            return getattr(values, name)(*args, **options)

    return method


EXPORTS = {name: _define_export(name) for name in (*COPYING_METHODS, *MEMORY_METHODS)}
for _name, _method in EXPORTS.items():
    setattr(TracedTensor, _name, _method)
