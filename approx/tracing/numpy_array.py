"""The array that a NumPy function gets during a trace.

It is no `ndarray`: a subclass would lose its node in `np.asarray` without notice, whereas this sees
every ufunc, every function and each attempt to convert it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from approx.graph.nodes import Node, RealArray
from approx.graph.primitives import Axes
from approx.tracing.memory import Buffer, StridedLayout
from approx.tracing.recorder import embed_constant

if TYPE_CHECKING:
    from approx.tracing.numpy_tracer import NumpyTracer

METADATA = ("shape", "dtype", "ndim", "size", "itemsize", "nbytes", "flags", "strides", "device")
FUNCTION_METHODS = (
    *("mean", "var", "std", "cumsum", "cumprod", "dot", "round", "conj", "conjugate"),
    *("squeeze", "swapaxes", "take", "repeat", "diagonal", "choose", "put"),
    *("argmax", "argmin", "argsort", "argpartition", "nonzero", "searchsorted"),
)
"""`array.method(...)` is `np.method(array, ...)`."""
REDUCTION_METHODS: dict[str, np.ufunc] = {
    "sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum,
    "all": np.logical_and, "any": np.logical_or,
}  # fmt: skip


class ArrayBuffer(Buffer):
    """The memory of `base`. Once `is_exposed`, untraced code may read and write it."""

    def __init__(self, base: RealArray, node: Node) -> None:
        self.base, self.is_exposed = base, False
        super().__init__(base.size, self.get_layout(base), node)

    def get_layout(self, view: RealArray) -> StridedLayout:
        offset = 0 if view is self.base else view.ctypes.data - self.base.ctypes.data
        strides = tuple(stride // view.itemsize for stride in view.strides)
        return StridedLayout(offset // view.itemsize, view.shape, strides)


class TracedArray(NDArrayOperatorsMixin):
    """A NumPy array or scalar, with its node. After the trace it behaves as its `values`."""

    __slots__ = ("__weakref__", "_node", "_version", "buffer", "tracer", "values")

    def __init__(
        self, tracer: NumpyTracer, values: Any, node: Node, buffer: ArrayBuffer | None
    ) -> None:
        self.tracer, self.values, self.buffer = tracer, values, buffer
        self._node, self._version = node, buffer.version if buffer else 0

    @property
    def node(self) -> Node:
        if self.buffer and self.buffer.is_exposed:
            return embed_constant(self.values, self.values.dtype.name)
        if self.buffer and self.buffer.version != self._version:
            self._node = self.buffer.read(self.buffer.get_layout(self.values))
            self._version = self.buffer.version
        return self._node

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes the branch that it would take untraced."""
        return type(self.values)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **options: object
    ) -> object:
        return self.tracer.call_ufunc(ufunc, method, inputs, options)

    def __array_function__(
        self,
        function: Callable[..., object],
        _types: object,
        args: tuple[object, ...],
        options: dict[str, object],
    ) -> object:
        return self.tracer.call_function(function, args, options)

    def __array_namespace__(self, api_version: str | None = None) -> object:
        return np

    def __getattr__(self, name: str) -> Any:
        if name in METADATA:
            return getattr(self.values, name)
        if name in REDUCTION_METHODS:
            return partial(_call_reduction, REDUCTION_METHODS[name], self)
        if name in FUNCTION_METHODS:
            return partial(getattr(np, name), self)
        if name.startswith("__") or not hasattr(self.values, name):
            raise AttributeError(name)
        return getattr(self.tracer.export(self, f".{name}"), name)

    T = property(lambda self: np.transpose(self))
    mT = property(lambda self: np.swapaxes(self, -1, -2))
    real = property(lambda self: np.real(self))

    @property
    def imag(self) -> Any:
        if np.iscomplexobj(self.values):
            return np.imag(self.tracer.export(self, ".imag"))
        return np.zeros(self.shape, self.dtype)

    def __getitem__(self, key: Any) -> Any:
        return self.tracer.get_item(self, key)

    def __setitem__(self, key: object, value: Any) -> None:
        self.tracer.set_item(self, key, value)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self.values)))

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        values = self.tracer.export(self, "conversion to a plain array")
        return np.asarray(values).__array__(dtype, copy=copy or None)

    def __float__(self) -> float:
        return float(self.tracer.export(self, "float() or a function of `math`"))

    def __bool__(self) -> bool:
        return bool(self.tracer.export(self.astype(bool, copy=False), "bool()"))

    def __int__(self) -> int:
        return int(self.tracer.export(self.astype(np.int64, copy=False), "int()"))

    def __index__(self) -> int:
        self.values.__index__()
        return int(self)

    def __round__(self, digit_count: int | None = None) -> Any:
        return int(np.rint(self)) if digit_count is None else np.round(self, digit_count)

    def __hash__(self) -> int:
        return hash(self.tracer.export(self, "hash()"))

    def __repr__(self) -> str:
        return self.tracer.recorder.format_value(self.node, lambda: repr(self.values))

    def __str__(self) -> str:
        return format(self)

    def __format__(self, specification: str) -> str:
        return self.tracer.recorder.format_value(
            self.node, lambda: format(self.values, specification)
        )

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.tracer.export(self, "pickling").__reduce_ex__(protocol)

    def __deepcopy__(self, _memo: object = None) -> object:
        return self.copy("K")

    __copy__ = __deepcopy__

    def astype(self, dtype: DTypeLike | None, *args: Any, **options: Any) -> Any:
        return self.tracer.apply_conversion(
            lambda x: x.astype(dtype, *args, **options), self, "astype"
        )

    def copy(self, order: str = "C") -> Any:
        return self.tracer.apply_conversion(lambda x: x.copy(order), self, "copy")

    def clip(
        self,
        min: ArrayLike | None = None,
        max: ArrayLike | None = None,
        out: Any = None,
        **options: Any,
    ) -> Any:
        return np.clip(self, min, max, out=out, **options)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(
            self, axes[0] if len(axes) == 1 and not np.isscalar(axes[0]) else axes or None
        )

    def ravel(self, order: Literal["C", "F", "A", "K"] = "C") -> Any:
        return np.ravel(self, order)

    def flatten(self, order: Literal["C", "F", "A", "K"] = "C") -> Any:
        return self.ravel(order).copy()

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1, **options: Any) -> Any:
        return np.diagonal(self, offset, axis1, axis2).sum(-1, **options)

    def fill(self, value: object) -> None:
        self[...] = value

    def sort(self, axis: int = -1, **options: Any) -> None:
        self[...] = np.sort(self, axis, **options)

    def partition(self, kth: Any, axis: int = -1, **options: Any) -> None:
        self[...] = np.take_along_axis(self, np.argpartition(self, kth, axis, **options), axis)


def _call_reduction(
    ufunc: np.ufunc, array: TracedArray, axis: Axes = None, *args: Any, **options: Any
) -> Any:
    has_dtype = ufunc in (np.add, np.multiply)
    names = ("dtype",) * has_dtype + ("out", "keepdims", "initial", "where")
    return ufunc.reduce(array, axis, **dict(zip(names, args, strict=False)), **options)


def map_arrays(convert: Callable[[TracedArray], Any], value: Any) -> Any:
    """Convert each `TracedArray` in the arguments of a NumPy function."""
    kind = type(value)
    if kind is TracedArray:
        return convert(value)
    if kind is tuple or kind is list:
        return kind([map_arrays(convert, item) for item in value])
    if kind is slice:
        return slice(*map_arrays(convert, (value.start, value.stop, value.step)))
    return {k: map_arrays(convert, v) for k, v in value.items()} if kind is dict else value


def strip_tracing(value: Any) -> Any:
    return map_arrays(lambda array: array.values, value)


def find_traced_arrays(value: object) -> list[TracedArray]:
    arrays: list[TracedArray] = []
    map_arrays(arrays.append, value)
    return arrays
