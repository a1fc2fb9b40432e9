"""The node that each tensor holds during a trace: each storage has a `Buffer`."""

import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from approx.graph.dtypes import is_float_dtype
from approx.graph.nodes import Node, RealArray
from approx.graph.primitives import stop_gradient
from approx.tracing.memory import Buffer, StridedLayout
from approx.tracing.numpy_array import TracedArray
from approx.tracing.numpy_bridge import NumpyBridge
from approx.tracing.recorder import BridgeRequired, Recorder, embed_constant
from approx.tracing.torch_calls import get_dtype_name
from approx.tracing.torch_tensor import TracedTensor, get_untraced_alias


def to_array(tensor: Tensor) -> RealArray:
    """NumPy has no bfloat16, so narrow floats become float32."""
    tensor = get_untraced_alias(tensor)
    is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
    # A copy, since `numpy` makes a storage impossible to resize.
    return (tensor.float() if is_narrow else tensor.clone()).numpy(force=True)


def get_layout(tensor: Tensor) -> StridedLayout:
    return StridedLayout(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


def get_storage(tensor: Tensor) -> UntypedStorage:
    return torch._C.TensorBase.untyped_storage(tensor)


def is_in_custom_forward() -> bool:
    """Only `autograd.Function.apply` and inference mode switch forward-mode gradients off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class TensorMemory:
    """A tensor whose storage has no buffer is a constant."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.thread_id = recorder, threading.get_ident()
        self._buffers: weakref.WeakKeyDictionary[UntypedStorage, Buffer] = (
            weakref.WeakKeyDictionary()
        )
        self._exposed_storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._custom_forward_tensors: dict[int, Tensor] = {}
        self._depth, self._tracks_gradient = 0, False
        self.bridge = NumpyBridge(self) if recorder.bridges_numpy else None

    @staticmethod
    def is_data(value: object) -> bool:
        return isinstance(value, Tensor)

    def wrap_argument(self, name: str, tensor: Tensor) -> Tensor:
        with torch.inference_mode(False):
            copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        self._bind_node(
            copy, self.recorder.add_parameter(name, to_array(copy), get_dtype_name(copy.dtype))
        )
        self._tracks_gradient |= tensor.requires_grad
        self._mark_tensor(copy)
        return copy

    def unwrap_result(self, value: object) -> tuple[Tensor, Node] | None:
        if not isinstance(value, Tensor):
            return None
        with torch._C.DisableTorchFunction():
            return get_untraced_alias(value), self._read_operand(value)

    def release_arrays(self) -> None:
        for tensor in list(self._tensors.values()):
            tensor.__class__ = Tensor
            del vars(tensor)["tracer"]
        if self.bridge:
            self.bridge.release_arrays()

    def bridge_tensor(self, tensor: Tensor) -> TracedArray | None:
        """The result of `tensor.numpy()` in a custom forward or backward pass; otherwise None."""
        is_custom = is_in_custom_forward() or torch._C._current_autograd_node() is not None
        if self.recorder.is_paused or threading.get_ident() != self.thread_id or not is_custom:
            return None
        if self.bridge is None:
            raise BridgeRequired
        with self.recorder.pause(), torch._C.DisableTorchFunction():
            self._exposed_storages.add(get_storage(tensor))
            if is_in_custom_forward():
                self.recorder.has_custom_backward = True
            return self.bridge.wrap_tensor(to_array(tensor), self._read_operand(tensor))

    def adopt_tensor(self, tensor: Tensor, node: Node) -> None:
        """Trace a tensor that the bridge has made from an array."""
        self._bind_node(tensor, node)
        self._exposed_storages.add(get_storage(tensor))
        self._mark_tensor(tensor)
        if is_in_custom_forward():
            self._custom_forward_tensors[id(tensor)] = tensor

    def export(self, tensor: Tensor, route: str, exposes_memory: bool) -> Tensor:
        """Values for untraced code. Integers become a guard, and floats leave the trace."""
        was_paused = self.recorder.is_paused and threading.get_ident() == self.thread_id
        with self.recorder.pause(), torch._C.DisableTorchFunction():
            if was_paused:
                return get_untraced_alias(tensor)
            if not (node := self._read_node(tensor)).is_varying and exposes_memory:
                self._exposed_storages.add(get_storage(tensor))
            if tensor.is_floating_point() or tensor.is_complex():
                self.recorder.record_escape(node, route)
            return get_untraced_alias(self._concretize_tensor(tensor))

    def format_tensor(self, tensor: Tensor, format_text: Callable[[Tensor], str]) -> str:
        with self.recorder.pause(), torch._C.DisableTorchFunction():
            node = self._read_node(tensor)
            return self.recorder.format_value(node, lambda: format_text(get_untraced_alias(tensor)))

    def _mark_tensor(self, tensor: Tensor) -> None:
        if type(tensor) is Tensor:
            vars(tensor)["tracer"], tensor.__class__ = self, TracedTensor
            self._tensors[id(tensor)] = tensor

    def _read_node(self, tensor: Tensor) -> Node:
        buffer = self._buffers.get(get_storage(tensor))
        if buffer is None or not tensor.numel():
            return embed_constant(to_array(tensor), get_dtype_name(tensor.dtype))
        return buffer.read(get_layout(tensor))

    def _read_operand(self, tensor: Tensor) -> Node:
        """Where autograd does not follow a value, it was detached on purpose."""
        node = self._read_node(tensor)
        if self._depth > 1 or not (self._tracks_gradient and node.is_varying):
            return node
        is_followed = tensor.requires_grad or id(tensor) in self._custom_forward_tensors
        return node if is_followed or not is_float_dtype(node.dtype) else stop_gradient(node)

    def _bind_node(self, tensor: Tensor, node: Node) -> None:
        storage = get_storage(tensor)
        self._buffers[storage] = Buffer(
            storage.nbytes() // tensor.itemsize, get_layout(tensor), node
        )

    def _write_node(self, tensor: Tensor, node: Node) -> None:
        storage = get_storage(tensor)
        size, buffer = storage.nbytes() // tensor.itemsize, self._buffers.get(storage)
        if storage in self._exposed_storages:
            self.recorder.record_escape(node, "a write into memory that is shared with NumPy")
            self._buffers.pop(storage, None)
            return
        if buffer is None or buffer.size != size:
            entire = get_untraced_alias(tensor).as_strided((size,), (1,), 0)
            self._bind_node(entire, embed_constant(to_array(entire), get_dtype_name(tensor.dtype)))
        if tensor.numel():
            self._buffers[storage].write(get_layout(tensor), node)

    def _is_varying(self, tensor: Tensor) -> bool:
        buffer = self._buffers.get(get_storage(tensor))
        return buffer is not None and buffer.contents.is_varying

    def _concretize_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() or tensor.is_complex() or not self._is_varying(tensor):
            return tensor
        values = to_array(tensor)
        exact = self.recorder.concretize_node(self._read_node(tensor), values)
        return get_untraced_alias(tensor).clone() if exact is values else tensor.new_tensor(exact)

    def _finish_node(self, node: Node | None, tensor: Tensor, operands: Sequence[Node]) -> Node:
        needs_values = node is None or self.recorder.observed is not None or tensor.is_complex()
        is_mismatch = node is not None and node.shape != tensor.shape
        values = (
            to_array(tensor) if needs_values or is_mismatch else np.broadcast_to(0, tensor.shape)
        )
        return self.recorder.finish_node(node, values, get_dtype_name(tensor.dtype), operands)
