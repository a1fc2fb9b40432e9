"""Tracing NumPy and SciPy: each call runs on untraced values, and its rule builds the node."""

import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from approx.graph.dtypes import RANKS
from approx.graph.indexing import compute_flat_indices, number_operands, stack
from approx.graph.nodes import Node, apply, as_node, attribute_to
from approx.graph.primitives import broadcast, cast, gather, reshape, scatter, select
from approx.tracing.kernel_definitions import Kernel
from approx.tracing.numpy_array import (
    ArrayBuffer,
    TracedArray,
    find_traced_arrays,
    map_arrays,
    strip_tracing,
)
from approx.tracing.numpy_calls import EQUIVALENTS, apply_ufunc_rule
from approx.tracing.numpy_patches import patch_constructors, replace_references
from approx.tracing.numpy_rules import DATA_PARAMETERS, FUNCTION_RULES, REARRANGEMENTS
from approx.tracing.recorder import Recorder, embed_constant

METADATA_FUNCTIONS = (
    *(np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.common_type),
    *(np.iscomplexobj, np.isrealobj, np.may_share_memory, np.shares_memory),
)
TEXT_FUNCTIONS = (np.array2string, np.array_repr, np.array_str)
FILL_VALUES = {np.zeros_like: 0, np.ones_like: 1, np.empty_like: math.nan}
get_signature = functools.cache(inspect.signature)


class NumpyTracer:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.numpy_call_depth = recorder, 0
        self._arrays: weakref.WeakValueDictionary[int, TracedArray] = weakref.WeakValueDictionary()

    @staticmethod
    def is_data(value: object) -> bool:
        return isinstance(value, np.ndarray | np.number | float | int) and type(value) is not bool

    def wrap_argument(self, name: str, value: object) -> object:
        values = np.array(value)
        node = self.recorder.add_parameter(name, values, values.dtype.name)
        return self.wrap_array(values if isinstance(value, np.ndarray) else values[()], node)

    def unwrap_result(self, value: object) -> tuple[object, Node] | None:
        if type(value) is not TracedArray:
            return None
        return value.values, value.node

    def activate(self, function: Callable[..., object]) -> AbstractContextManager[None]:
        return patch_constructors(self, function)

    def release_arrays(self) -> None:
        """Replace each traced array that the function has stored by its values."""
        if self._arrays:
            replace_references(list(self._arrays.values()))

    def wrap_array(
        self, values: object, node: Node, operands: Sequence[TracedArray] = ()
    ) -> TracedArray:
        """If `values` is a view of one of `operands`, it shares that array's buffer."""
        buffer = None
        if isinstance(values, np.ndarray):
            buffers = (x.buffer for x in operands if x.buffer)
            buffer = next((x for x in buffers if np.may_share_memory(x.base, values)), None)
            if buffer is None:
                values = values if values.flags.forc else values.copy()
                buffer = ArrayBuffer(values, node)
        array = TracedArray(self, values, node, buffer)
        self._arrays[id(array)] = array
        return array

    def get_node(self, value: Any) -> Node:
        """For an array, a number, or nested lists of them."""
        if type(value) is TracedArray:
            if value.tracer is self:
                return value.node
            value = value.tracer.export(value, "a nested trace")
        if type(value) in (int, float):
            return as_node(value)
        if isinstance(value, list | tuple) and find_traced_arrays(list(value)):
            return stack([self.get_node(item) for item in value], 0)
        if isinstance(value, np.ma.MaskedArray | np.matrix):
            raise NotImplementedError(f"an operand must be an ndarray; got {type(value).__name__}")
        values = np.asarray(value)
        return embed_constant(values, values.dtype.name)

    def export(self, array: TracedArray, route: str) -> Any:
        """Values for untraced code. Integers become a guard, and floats leave the trace."""
        if self.recorder.is_finished:
            return array.values
        node = array.node
        if not node.is_varying:
            if array.buffer and not array.buffer.contents.is_varying:
                array.buffer.is_exposed = True
            return array.values
        if array.dtype.kind in "biu":
            values = self.recorder.concretize_node(node, np.array(array.values))
            return values if array.buffer else values[()]
        self.recorder.record_escape(node, route)
        return array.values

    def export_operands(self, value: Any, route: str) -> Any:
        """For arguments that are only read, so that no memory is exposed."""
        return map_arrays(lambda x: self.export(x, route) if x.node.is_varying else x.values, value)

    @contextmanager
    def record_operation(self, operation: str) -> Iterator[None]:
        with attribute_to(self.recorder.locate_operation(operation)), self.recorder.pause():
            yield

    def _wrap_result(self, values: Any, node: Any, arguments: Any) -> Any:
        """Wrap a library's result, given the node or nodes from its rule."""
        if isinstance(values, tuple | list):
            nodes = node or [None] * len(values)
            parts = [
                self._wrap_result(x, part_node, arguments)
                for x, part_node in zip(values, nodes, strict=True)
            ]
            return values._make(parts) if hasattr(values, "_make") else type(values)(parts)
        operands = find_traced_arrays(arguments)
        nodes = [self.get_node(x) for x in operands]
        if type(values) in (bool, int, float):
            values = np.array(values)[()]
        if type(values) is not np.ndarray and not isinstance(values, np.generic):
            self.export_operands(operands, f"an object of type {type(values).__name__}")
            return values
        node = self.recorder.finish_node(node, np.asarray(values), values.dtype.name, nodes)
        return self.wrap_array(values, node, operands)

    def _write_node(self, target: Any, node: Node) -> None:
        if type(target) is not TracedArray or not target.buffer or target.buffer.is_exposed:
            self.recorder.record_escape(node, "a write into an array that is not traced")
        else:
            target.buffer.write(target.buffer.get_layout(target.values), node)

    def _store_result(self, target: Any, node: Node | None, operands: list[Node]) -> Any:
        """Record that the library has written its result into `target`."""
        values = np.asarray(strip_tracing(target))
        if node is not None and np.broadcast_shapes(node.shape, values.shape) == values.shape:
            node = broadcast(node, values.shape)
        self._write_node(
            target, self.recorder.finish_node(node, values, values.dtype.name, operands)
        )
        return target

    def apply_conversion(self, function: Callable[[Any], Any], source: Any, operation: str) -> Any:
        """Apply a function that changes only the dtype, the memory order or the leading axes."""
        if self.recorder.is_finished:
            return function(strip_tracing(source))
        with self.record_operation(operation):
            values = function(strip_tracing(source))
            if type(source) is TracedArray and values is source.values:
                return source
            return self._wrap_result(values, reshape(self.get_node(source), values.shape), source)

    def create_array(self, values: Any, fill_value: object, operation: str) -> Any:
        """Wrap a new array, so that the function can write traced values into it."""
        with self.record_operation(operation):
            node = self.get_node(fill_value)
            if np.broadcast_shapes(node.shape, values.shape) == values.shape:
                node = broadcast(node, values.shape)
            return self._wrap_result(values, node, fill_value)

    def call_ufunc(
        self, ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        run, name = getattr(ufunc, method), ufunc.__name__
        if self.recorder.is_finished:
            return run(*strip_tracing(inputs), **strip_tracing(options))
        if ufunc is np.modf and method == "__call__" and not options:
            return inputs[0] - (integer_part := np.trunc(inputs[0])), integer_part
        if ufunc is np.divmod and method == "__call__" and not options:
            return inputs[0] // inputs[1], inputs[0] % inputs[1]
        # `total += x` makes a new scalar.
        targets = [x for x in options.pop("out", ()) if not isinstance(x, np.generic | None)]
        with self.record_operation("sum" if (name, method) == ("add", "reduce") else name):
            arguments = inputs, options
            operands = [self.get_node(x) for x in find_traced_arrays((arguments, targets))]
            node = _try_rule(apply_ufunc_rule, self, name, method, inputs, options, targets)
            if node is None and _are_discrete(operands):
                arguments = self.export_operands(arguments, name)
                operands = []
            untraced_inputs, untraced_options = strip_tracing(arguments)
            if targets:
                untraced_options["out"] = tuple(strip_tracing(targets))
            values = run(*untraced_inputs, **untraced_options)
            if method == "at":
                self._store_result(inputs[0], node, operands)
                return None
            if not targets:
                return self._wrap_result(values, node, arguments)
            results = tuple(self._store_result(x, node, operands) for x in targets)
            return results if len(results) > 1 else results[0]

    def call_function(self, function: Any, args: Sequence[Any], options: dict[str, object]) -> Any:
        if self.recorder.is_finished or function in METADATA_FUNCTIONS:
            return function(*strip_tracing(args), **strip_tracing(options))
        if function in TEXT_FUNCTIONS:
            node = find_traced_arrays((args, options))[0].node
            return self.recorder.format_value(
                node, lambda: function(*strip_tracing(args), **strip_tracing(options))
            )
        options = {key: value for key, value in options.items() if value is not np._NoValue}
        if function in FILL_VALUES or function is np.full_like:
            values = function(*strip_tracing(args), **strip_tracing(options))
            if function is np.full_like:
                fill_value = args[1] if args[1:] else options["fill_value"]
            else:
                fill_value = FILL_VALUES[function] if values.dtype.kind == "f" else values
            return self.create_array(values, fill_value, function.__name__)
        function = np.nonzero if function is np.where and len(args) == 1 else function
        if function in EQUIVALENTS:
            return EQUIVALENTS[function](self, *args, **options)
        if (target := options.get("out")) is not None:
            result = function(*args, **{k: v for k, v in options.items() if k != "out"})
            self.set_item(target, ..., result)
            return target
        with self.record_operation(function.__name__):
            if _is_row_major_reshape(function, args, options):
                values = function(
                    args[0].values, *self.export_operands(args[1:], "shape"), **options
                )
                return self._wrap_result(values, reshape(args[0].node, values.shape), args[0])
            if function in REARRANGEMENTS:
                return self._apply_rearrangement(function, args, options)
            arguments = args, {k: v for k, v in options.items() if k != "out"}
            if (result := self._apply_rule(function, *arguments)) is not None:
                return result
            if not _is_python_function(function):
                if _are_discrete([x.node for x in find_traced_arrays(arguments)]):
                    arguments = self.export_operands(arguments, function.__name__)
                values = function(*strip_tracing(arguments[0]), **strip_tracing(arguments[1]))
                return self._wrap_result(values, None, arguments)
        self.numpy_call_depth += 1
        try:
            return function._implementation(*args, **options)
        finally:
            self.numpy_call_depth -= 1

    def _apply_rule(
        self, function: Callable[..., Any], args: Sequence[object], options: dict[str, object]
    ) -> Any:
        """The wrapped result, or None if no rule covers this function and variant."""
        if function not in FUNCTION_RULES or (
            function is np.einsum and not isinstance(args[0], str)
        ):
            return None
        signature = get_signature(rule := FUNCTION_RULES[function])
        try:
            bound = signature.bind_partial(*args, **options)
        except TypeError:
            return None
        data = [value for name, value in bound.arguments.items() if name in DATA_PARAMETERS]
        if bound.arguments.get("out") is not None or any(
            x.dtype.name not in RANKS for x in find_traced_arrays(data)
        ):
            return None
        for name, value in bound.arguments.items():
            if name in ("arrays", "operands"):
                bound.arguments[name] = [self.get_node(item) for item in value]
            elif name not in DATA_PARAMETERS:
                bound.arguments[name] = self.export_operands(value, f"the argument {name}")
            elif value is not None:
                bound.arguments[name] = self.get_node(value)
        if function is np.nan_to_num and not bound.arguments.get("copy", True):
            return None
        values = function(*strip_tracing(args), **strip_tracing(options))
        if "result_shape" in signature.parameters:
            bound.arguments["result_shape"] = np.shape(values)
        node = _try_rule(rule, *bound.args, **bound.kwargs)
        return None if node is None else self._wrap_result(values, node, data)

    def _apply_rearrangement(
        self, function: Callable[..., object], args: Sequence[object], options: dict[str, object]
    ) -> Any:
        arguments: dict[int | str, Any] = dict(enumerate(args)) | options
        data = {key: x for key, x in arguments.items() if key in REARRANGEMENTS[function]}
        static = self.export_operands(
            {k: v for k, v in arguments.items() if k not in data}, "an index"
        )
        nodes = [self.get_node(value) for value in data.values()]
        numbers, gather_numbered = number_operands(nodes)

        def call_on_arrays(arrays: Sequence[Any]) -> Any:
            merged = static | dict(zip(data, arrays, strict=True))
            positional = (merged[index] for index in range(len(args)))
            return function(*positional, **{key: merged[key] for key in options})

        untraced = strip_tracing(list(data.values()))
        if function in (np.reshape, np.ravel):
            # Their result may depend on the order in memory.
            np.copyto(ordered := np.empty_like(untraced[0], np.int64), numbers[0])
            numbers[0] = ordered
        values, moved = call_on_arrays(untraced), call_on_arrays(numbers)
        if values is None:
            self._store_result(args[0], gather_numbered(numbers[0]), nodes)
            return None
        return self._wrap_result(values, gather_numbered(moved), list(data.values()))

    def prepare_key(self, key: Any) -> list[Any]:
        """An integer array that varies stays a node; any other index is concretized."""

        def prepare_item(item: Any) -> Any:
            is_dynamic = type(item) is TracedArray and item.dtype.kind in "iu" and item.ndim
            return (
                item.node
                if is_dynamic and item.node.is_varying
                else self.export_operands(item, "an index")
            )

        return [prepare_item(item) for item in (key if type(key) is tuple else (key,))]

    def get_item(self, array: TracedArray, key: Any) -> Any:
        if self.recorder.is_finished:
            return array.values[strip_tracing(key)]
        with self.record_operation("getitem"):
            items = self.prepare_key(key)
            values = array.values[_merge_keys(items, key)]
            if all(map(_is_basic_index, items)):
                return self._wrap_result(values, array.node[*items], array)
            node = gather(array.node, compute_flat_indices(array.shape, items))
            return self._wrap_result(values, node, array)

    def set_item(self, array: Any, key: Any, value: Any) -> None:
        if self.recorder.is_finished or type(array) is not TracedArray:
            strip_tracing(array)[strip_tracing(key)] = map_arrays(np.asarray, value)
            return
        with self.record_operation("setitem"):
            old, new = array.node, self.get_node(value)
            if new.dtype not in RANKS:
                self.export_operands(value, f"an array of {new.dtype}")
            elif array.dtype.name in RANKS:
                new = cast(new, array.dtype.name)
            is_mask = type(key) is TracedArray and key.dtype == bool and key.shape == array.shape
            if is_mask and not new.ndim:
                array.values[key.values] = strip_tracing(value)
                self._write_node(array, select(key.node, new, old))
                return
            items = self.prepare_key(key)
            array.values[_merge_keys(items, key)] = strip_tracing(value)
            indices = compute_flat_indices(array.shape, items)
            new = reshape(new, new.shape[max(new.ndim - indices.ndim, 0) :])
            is_entire_array = all(
                x is ... or (type(x) is slice and x == slice(None)) for x in items
            )
            self._write_node(array, new if is_entire_array else scatter(old, indices, new))

    def replace_kernel(
        self, name: str, compute: Kernel, define: Kernel | None, inputs: Sequence[object]
    ) -> Any:
        """The floats of `compute`, with the nodes of `define` if there is a definition."""
        with self.recorder.pause():
            results = compute(*strip_tracing(list(inputs)))
        if not find_traced_arrays(list(inputs)):
            return results
        if define is None:
            with self.record_operation(name):
                operands, values = tuple(map(self.get_node, inputs)), results[0]
                attributes = {"kernel": compute}
                node = Node("unsupported", operands, attributes, values.shape, values.dtype.name)
                return [self.wrap_array(values, node)]
        with self.recorder.define_kernel(name):
            definitions = [self.get_node(part) for part in define(*inputs)]
        with self.record_operation(name):
            return [
                self._wrap_result(values, apply("cast", node), inputs)
                for values, node in zip(results, definitions, strict=True)
            ]


def _try_rule(rule: Callable[..., object], *args: object, **options: object) -> Any:
    try:
        return rule(*args, **options)
    except TypeError, IndexError, NotImplementedError:
        return None


def _are_discrete(nodes: Sequence[Node]) -> bool:
    return all(not x.is_varying or x.dtype == "bool" or "int" in x.dtype for x in nodes)


def _is_python_function(function: Callable[..., object]) -> bool:
    return hasattr(getattr(function, "_implementation", None), "__code__")


def _is_row_major_reshape(
    function: Callable[..., object], args: Sequence[object], options: dict[str, object]
) -> bool:
    if function not in (np.reshape, np.ravel) or not args:
        return False
    positional_order = args[1:] if function is np.ravel else args[2:]
    return options.get("order", "C") == "C" and positional_order in ((), ("C",))


def _is_basic_index(item: Any) -> bool:
    is_integer = isinstance(item, int | np.integer) and not isinstance(item, bool)
    return is_integer or item is None or item is ... or type(item) is slice


def _merge_keys(items: Sequence[Any], key: Any) -> tuple[Any, ...]:
    originals = key if type(key) is tuple else (key,)
    return tuple(
        x.values if isinstance(item, Node) else item
        for item, x in zip(items, originals, strict=True)
    )
