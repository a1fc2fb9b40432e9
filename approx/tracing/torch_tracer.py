"""Tracing torch with a dispatch mode: each operator has a rule or a decomposition."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from approx.graph.dtypes import RANKS, is_float_dtype
from approx.graph.indexing import number_operands
from approx.graph.nodes import Node, RealArray, SourceLocation, apply, attribute_to
from approx.graph.primitives import make_full, with_gradient_of
from approx.tracing.kernel_definitions import Kernel
from approx.tracing.recorder import Recorder
from approx.tracing.torch_calls import OperatorCall, get_dtype_name, list_tensors, map_arguments
from approx.tracing.torch_memory import (
    TensorMemory,
    get_layout,
    get_storage,
    is_in_custom_forward,
    to_array,
)
from approx.tracing.torch_rules import DATA_ARGUMENTS, OPERATOR_RULES, REARRANGEMENTS, VIEW_RULES
from approx.tracing.torch_tensor import get_untraced_alias

aten = torch.ops.aten
UNINITIALIZED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
FACTORY_SUFFIXES = tuple(f"{x}_like" for x in ("zeros", "ones", "full", "rand", "randn", "randint"))
MASK_OPERATORS = ("index", "_unsafe_index", "index_put", "_index_put_impl", "_unsafe_index_put")
UNIQUE_OPERATORS = ("_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive")
ASSERTIONS = ("_linalg_check_errors", "_assert_async", "_assert_tensor_metadata", "record_stream")


class TorchTracer(TorchDispatchMode, TensorMemory):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        TensorMemory.__init__(self, recorder)
        self._forward_locations: dict[int, SourceLocation] = {}
        self._active_decompositions: list[OpOverload] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first trace imports the compiler, which takes seconds."""
        return False

    @contextmanager
    def activate(self, function: Callable[..., object]) -> Iterator[None]:
        with self, self.bridge.activate(function) if self.bridge else nullcontext():
            yield

    def replace_kernel(self, name: str, compute: Kernel, define: Any, inputs: Sequence[Any]) -> Any:
        """The floats of `compute`, with the nodes and the backward pass of `define`."""
        with self.recorder.pause():
            results = compute(*(get_untraced_alias(x) if self.is_data(x) else x for x in inputs))
        if not all(map(self.is_data, inputs)):
            return results
        with self.recorder.define_kernel(name):
            parts = zip(define(*inputs), results, strict=True)
            copies = [part.to(result.dtype, copy=True) for part, result in parts]
        location = self.recorder.locate_operation(name)
        with attribute_to(location), self.recorder.pause(), torch._C.DisableTorchFunction():
            for copy, result in zip(copies, results, strict=True):
                copy.data.copy_(result)
                self._bind_node(
                    copy, self._finish_node(apply("cast", self._read_node(copy)), copy, [])
                )
        return copies

    def _locate_operator(self, name: str) -> SourceLocation:
        """A backward operation has no line of its own, so it takes that of its forward one."""
        location = self.recorder.locate_operation(name.lstrip("_"))
        backward = torch._C._current_autograd_node()
        if backward is None:
            self._forward_locations.setdefault(torch._C._autograd._get_sequence_nr() - 1, location)
        elif not location.line:
            forward_name = backward.name().partition("Backward")[0].lower()
            location = self._forward_locations.get(backward._sequence_nr(), location)._replace(
                operation=f"{location.operation}, in the gradient of {forward_name}"
            )
        return location

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        call = OperatorCall(func, args, kwargs or {})
        with torch._C.DisableTorchFunction():
            if self.recorder.is_paused:
                return call.execute()
            if _is_composite(func):
                with self:
                    return func.decompose(*args, **call.kwargs)
            self._depth += 1
            try:
                if self._depth == 1:
                    return self._record_outermost(call)
                result = self._record_operator(call)
                # The result then goes to the user's own code.
                if any(x.name() in OPDEFS for x in self._active_decompositions):
                    map_arguments(Tensor, self._mark_tensor, result)
                return result
            finally:
                self._depth -= 1

    def _record_outermost(self, call: OperatorCall) -> object:
        is_custom = is_in_custom_forward()
        if not is_custom:
            self._custom_forward_tensors.clear()
        with attribute_to(self._locate_operator(call.name)):
            result = self._record_operator(call)
        for tensor in list_tensors(result):
            self._mark_tensor(tensor)
            if is_custom:
                self._custom_forward_tensors[id(tensor)] = tensor
                self.recorder.has_custom_backward = True
        return result

    def _record_operator(self, call: OperatorCall) -> object:
        (func, args, _), name = call, call.name
        is_random = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name
        self.recorder.is_random |= is_random
        if func.is_view or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"):
            return self._record_view(call)
        if torch.Tag.inplace_view in func.tags or name in ASSERTIONS:
            return call.execute()
        if func._schema.is_mutable and "batch_norm" not in name:
            return self._record_mutation(call, is_random)
        if name in UNINITIALIZED or name.endswith(FACTORY_SUFFIXES) or name.startswith("new_"):
            result = call.execute()
            if name in UNINITIALIZED and result.is_floating_point() and not result.is_meta:
                dtype = get_dtype_name(result.dtype)
                self._bind_node(result, make_full(tuple(result.shape), math.nan, dtype))
            return result
        if name in UNIQUE_OPERATORS and args[0].is_floating_point() and args[0].numel():
            return self._record_unique(call)
        call = self._concretize_indices(call)
        result = call.execute()
        operands, outputs = list(map(self._read_operand, call.tensors)), list_tensors(result)
        has_float_output = any(x.is_floating_point() for x in outputs)
        if not (any(x.is_varying for x in operands) or (operands and has_float_output)):
            return result
        nodes = None if is_random else self._translate_operator(call, operands)
        is_discrete = all(
            x.dtype in RANKS and not (x.is_varying and is_float_dtype(x.dtype)) for x in operands
        )
        if nodes is None and is_discrete and not is_random:
            return call.convert_tensors(self._concretize_tensor).execute()
        if not outputs:
            return self._record_number(name, result, nodes[0] if nodes else None, operands)
        for output, node in zip(outputs, [*(nodes or ()), *[None] * len(outputs)], strict=False):
            self._bind_node(output, self._finish_node(node, output, operands))
        if "batch_norm" in name and "backward" not in name and any(x is True for x in args):
            for statistic in list_tensors(args[3:5]):
                self._write_node(statistic, self._finish_node(None, statistic, operands))
        return result

    def _record_unique(self, call: OperatorCall) -> object:
        """Only the order of the elements matters, so their ranks are the guard."""
        func, args, kwargs = call
        with self:
            ordered = args[0].flatten().sort().values
            ranks = torch.searchsorted(ordered, args[0].contiguous())
        unique_ranks, *others = func(self._concretize_tensor(ranks), *args[1:], **kwargs)
        with self:
            return ordered[unique_ranks], *others

    def _concretize_indices(self, call: OperatorCall) -> OperatorCall:
        """Masks and indices that decide the shape of the result, or that no rule takes as nodes."""
        args = list(call.args)
        if call.name in ("nonzero", "nonzero_static"):
            with self:
                mask = args[0] != 0
            args[0] = self._concretize_tensor(mask)
        elif call.name in MASK_OPERATORS:
            args[1] = [self._concretize_tensor(x) if _is_mask(x) else x for x in args[1]]
        elif call.name in REARRANGEMENTS:
            for index, argument in enumerate(call.operator._schema.arguments[: len(args)]):
                if argument.name not in DATA_ARGUMENTS:
                    args[index] = map_arguments(Tensor, self._concretize_tensor, args[index])
        return call._replace(args=args)

    def _record_number(
        self, name: str, result: object, node: Node | None, operands: list[Node]
    ) -> object:
        if node is not None and type(result) is bool:
            return bool(self.recorder.concretize_node(node, np.array(result)))
        route = ".item() or float()" if name == "_local_scalar_dense" else name
        for operand in operands:
            self.recorder.record_escape(operand, route)
        return result

    def _record_view(self, call: OperatorCall) -> object:
        result, (base, *options), name = call.execute(), call.args, call.name
        buffer = self._buffers.get(get_storage(base))
        if name == "lift_fresh" and not get_storage(base).resizable():
            self._exposed_storages.add(get_storage(base))  # It comes from `torch.from_numpy`.
        if buffer is None:
            return result
        for view in list_tensors(result):
            if view.dtype != base.dtype or view.is_neg() or view.is_conj():
                self.recorder.record_escape(buffer.contents, f"{name}, a view of its bits")
                if not buffer.contents.is_varying:
                    self._buffers.pop(get_storage(base), None)
        if name in VIEW_RULES and base.numel() and not self.recorder.escape:
            layout = get_layout(result)
            if layout not in buffer.views and result.dtype == base.dtype:
                node = buffer.read(get_layout(base))
                buffer.views[layout] = VIEW_RULES[name](node, layout.shape, *options, **call.kwargs)
        return result

    def _record_mutation(self, call: OperatorCall, is_random: bool) -> object:
        """An in-place or `out=` operator stores the result of its functional variant."""
        (func, args, kwargs), name, named = call, call.name, call.bind_arguments()
        written = [x for x in func._schema.arguments if x.alias_info and x.alias_info.is_write]
        targets = list_tensors([named.get(argument.name) for argument in written])
        options = {k: v for k, v in kwargs.items() if not any(x.name == k for x in written)}
        sources = list_tensors((args[1:] if is_random else args, options))
        operands, results = list(map(self._read_operand, sources)), []
        if not is_random and operands and hasattr(aten, name) and len(written) <= len(targets):
            self._depth -= 1
            try:
                with self, attribute_to(self.recorder.locate_operation(name)):
                    results = list_tensors(getattr(aten, name)(*args, **options))
            except RuntimeError:
                results = []
            finally:
                self._depth += 1
        if len(results) != len(targets):
            results = []
        previous = [
            self._read_node(x) if x.requires_grad and not torch.is_grad_enabled() else None
            for x in targets
        ]
        if name in MASK_OPERATORS or name in REARRANGEMENTS:
            call = self._concretize_indices(call)
        result = call.execute()
        for index, target in enumerate(targets):
            node = self._finish_node(
                self._read_node(results[index]) if results else None, target, operands
            )
            # Autograd takes an update under `no_grad`, such as a clamp, for the identity.
            old = previous[index]
            if old is not None and old.shape == node.shape and torch._C._is_fwd_grad_enabled():
                node = with_gradient_of(node, old)
            self._write_node(target, node)
        return result

    def _translate_operator(
        self, call: OperatorCall, operands: list[Node]
    ) -> Sequence[Node | None] | None:
        """The node of each output, or None if the operator has no rule and no decomposition."""
        (func, args, _), name = call, call.name
        if any(x.dtype not in RANKS for x in operands):
            return None
        if name in REARRANGEMENTS:
            return [self._apply_rearrangement(call)]
        if func.namespace == "aten" and (rule := OPERATOR_RULES.get(name.removeprefix("special_"))):
            remaining = iter(operands)

            def convert_tensor(tensor: Tensor) -> Node | RealArray:
                node = next(remaining)
                is_index = name in MASK_OPERATORS and any(tensor is index for index in args[1])
                return to_array(tensor) if is_index and not node.is_varying else node

            with suppress(TypeError, IndexError, ValueError):
                converted = call.convert_tensors(convert_tensor)
                if (nodes := rule(*converted.args, **converted.kwargs)) is not None:
                    return nodes if isinstance(nodes, tuple) else [nodes]
        return self._run_decomposition(call, operands)

    def _run_decomposition(self, call: OperatorCall, operands: list[Node]) -> list[Node] | None:
        decomposition = _find_decomposition(call.operator)
        if decomposition is None or self._active_decompositions.count(call.operator) > 1:
            return None
        remaining = iter(operands)

        def copy_operand(tensor: Tensor) -> Tensor:
            if (node := next(remaining)).op == "stop_gradient":
                self._bind_node(tensor := tensor.clone(), node)
            return tensor

        func, args, kwargs = call.convert_tensors(copy_operand)
        observed, self.recorder.observed = self.recorder.observed, None
        self._active_decompositions.append(func)
        try:
            with self, torch.no_grad():
                result = decomposition(*args, **kwargs)
        except RuntimeError, AssertionError, TypeError, IndexError:
            return None
        finally:
            self._active_decompositions.pop()
            self.recorder.observed = observed
        return [self._read_node(x) for x in list_tensors(result)] or None

    def _apply_rearrangement(self, call: OperatorCall) -> Node:
        named = call.bind_arguments()
        data = {k: x for k, x in named.items() if k in DATA_ARGUMENTS and isinstance(x, Tensor)}
        numbers, gather_numbered = number_operands([self._read_operand(x) for x in data.values()])
        named = map_arguments(Tensor, Tensor.cpu, named)
        named |= dict(zip(data, map(torch.from_numpy, numbers), strict=True))
        options = {key: named.pop(key) for key in call.kwargs}
        return gather_numbered(call.operator(*named.values(), **options).numpy())


@functools.cache
def _is_composite(func: OpOverload) -> bool:
    """Whether torch defines it by other operators. Above autograd, it would not reach the mode."""
    return (
        func.namespace != "profiler"
        and func._can_decompose()
        and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd")
        and not torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CPU")
    )


def _find_decomposition(func: OpOverload) -> Callable[..., object] | None:
    if (definition := OPDEFS.get(func.name())) is not None:
        # An operator from `torch.library.custom_op`, unless a device has a kernel of its own.
        return definition._init_fn if definition._backend_fns.keys() == {None} else None
    return decomposition_table.get(func) or getattr(func, "impl_aten", None)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
