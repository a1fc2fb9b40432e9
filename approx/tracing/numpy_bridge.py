"""NumPy code inside a custom `torch.autograd.Function`, traced into the graph of the tensors."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from approx.graph.nodes import Node, RealArray
from approx.tracing.numpy_array import TracedArray
from approx.tracing.numpy_tracer import NumpyTracer

if TYPE_CHECKING:
    from approx.tracing.torch_memory import TensorMemory

CONVERTERS = ("from_numpy", "as_tensor", "asarray", "tensor")
"""They take only a real `ndarray`, and no mode sees them during a backward pass."""
_lock = threading.RLock()


class NumpyBridge(NumpyTracer):
    """The libraries would share memory, so a later write on either side is refused."""

    def __init__(self, memory: TensorMemory) -> None:
        super().__init__(memory.recorder)
        self.memory = memory

    @contextmanager
    def activate(self, function: Callable[..., object]) -> Iterator[None]:
        with _lock, super().activate(function):
            originals = {name: getattr(torch, name) for name in CONVERTERS}
            vars(torch).update({name: _wrap_converter(x) for name, x in originals.items()})
            try:
                yield
            finally:
                vars(torch).update(originals)

    def wrap_tensor(self, values: RealArray, node: Node) -> TracedArray:
        values.flags.writeable = False
        return self.wrap_array(values, node)

    def convert_array(self, array: TracedArray) -> Tensor:
        with self.recorder.pause(), torch._C.DisableTorchFunction():
            tensor = torch.from_numpy(np.array(array.values))
            self.memory.adopt_tensor(tensor, array.node)
        if array.buffer:
            array.values.flags.writeable = array.buffer.base.flags.writeable = False
        return tensor


def _wrap_converter(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def convert_argument(*args: Any, **options: Any) -> Tensor:
        if not (args and type(args[0]) is TracedArray and type(args[0].tracer) is NumpyBridge):
            return original(*args, **options)
        tensor = args[0].tracer.convert_array(args[0])
        return tensor.to(options.get("device"), args[1] if args[1:] else options.get("dtype"))

    return convert_argument
