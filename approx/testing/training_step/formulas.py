"""Turn the torch calls on the culprit lines into a function that `repair_formula` can take."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import resolve_name

from approx.interpreters.source_code import SourceText
from approx.repair.modules import compile_source
from approx.testing.training_step.comparison import compute_norms, compute_relative_error
from approx.testing.training_step.locations import SourceLine, find_variable_name
from approx.testing.training_step.promotion import TorchCall, execute_promoted, widen_dtype
from approx.testing.training_step.results import StepFormula
from approx.tracing.containers import FORMATS
from approx.tracing.torch_calls import get_dtype_name, list_tensors, map_arguments
from approx.tracing.trace import trace_function

MAX_CALL_COUNT, MAX_ELEMENT_COUNT = 40, 100_000
# Python would compute with these values, and the formula would have them as constants.
VALUE_READERS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__bool__"}


@dataclass(eq=False)
class Value:
    """A tensor that a culprit line read or produced. It has a copy if it is small."""

    name: str | None
    copy: Tensor | None
    requires_grad: bool
    producer: Operation | None = None
    is_used_inside: bool = False
    is_used_outside: bool = False


class Operation(NamedTuple):
    """`call` has a `Value` in place of each tensor."""

    position: int
    call: TorchCall
    operands: list[Value]
    results: list[Value]
    autocast: tuple[str, torch.dtype] | None


@dataclass
class FormulaRecorder:
    """Executes each call as written, and records the data flow on `lines`."""

    lines: Collection[SourceLine]
    operations: list[Operation] = field(default_factory=list)
    unsupported_lines: set[SourceLine] = field(default_factory=set)
    # By `id` and version. Holding the tensor keeps its `id` from being reused.
    values: dict[tuple[int, int], tuple[Tensor, Value]] = field(default_factory=dict)

    def __call__(self, call: TorchCall) -> Any:
        tensors = list_tensors((call.args, call.kwargs))
        if call.source_line not in self.lines or call.source_line.layer:
            for key in self.values.keys() & map(_get_key, tensors):
                self.values[key][1].is_used_outside = True
            return call.execute()
        if call.is_in_place or "out" in call.kwargs or call.name in VALUE_READERS:
            self.unsupported_lines.add(call.source_line)
        operands = list(map(self._read_value, tensors))
        result = call.execute()
        if outputs := list_tensors(result):
            device = outputs[0].device.type
            is_autocast = torch.is_autocast_enabled(device)
            operation = Operation(
                len(self.operations),
                _replace_leaves(call, Tensor, dict(zip(map(id, tensors), operands, strict=True))),
                operands,
                [],
                (device, torch.get_autocast_dtype(device)) if is_autocast else None,
            )
            operation.results.extend(self._add_value(x, None, operation) for x in outputs)
            self.operations.append(operation)
            for operand in operands:
                operand.is_used_inside = True
            if not isinstance(result, Tensor) and len(result) != len(outputs):
                self.unsupported_lines.add(call.source_line)
        return result

    def _read_value(self, tensor: Tensor) -> Value:
        if (known := self.values.get(_get_key(tensor))) is None:
            return self._add_value(tensor, find_variable_name(tensor), None)
        known[1].name = known[1].name or find_variable_name(tensor)
        return known[1]

    def _add_value(self, tensor: Tensor, name: str | None, producer: Operation | None) -> Value:
        is_small = tensor.layout == torch.strided and tensor.numel() <= MAX_ELEMENT_COUNT
        copy = tensor.detach().clone() if is_small else None
        value = Value(name, copy, tensor.requires_grad, producer)
        self.values[_get_key(tensor)] = tensor, value
        return value

    def extract_formulas(self) -> dict[SourceLine, StepFormula]:
        """Return for each line its formula. Of several runs of a line, the least accurate wins."""
        formulas: dict[SourceLine, tuple[float, StepFormula]] = {}
        for group in _group_operations(self.operations):
            lines = {operation.call.source_line for operation in group}
            if lines & self.unsupported_lines or not (formula := _build_formula(group)):
                continue
            error = _measure_error(group)
            for line in lines:
                if line not in formulas or error > formulas[line][0]:
                    formulas[line] = error, formula
        return {line: formula for line, (_, formula) in formulas.items()}


def _get_key(tensor: Tensor) -> tuple[int, int]:
    return id(tensor), 0 if tensor.is_inference() else tensor._version


def _replace_leaves(call: TorchCall, kind: type, replacements: dict[int, Any]) -> TorchCall:
    args, kwargs = map_arguments(kind, lambda x: replacements[id(x)], (call.args, call.kwargs))
    return call._replace(args=args, kwargs=kwargs)


def _group_operations(operations: Sequence[Operation]) -> list[list[Operation]]:
    """Return the connected components of the data flow, each in the order of execution."""
    parents = list(range(len(operations)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = index = parents[parents[index]]
        return index

    for operation in operations:
        for producer in (x.producer for x in operation.operands if x.producer):
            parents[find_root(producer.position)] = operation.position
    groups: dict[int, list[Operation]] = {}
    for operation in operations:
        groups.setdefault(find_root(operation.position), []).append(operation)
    return list(groups.values())


def _list_inputs(group: Sequence[Operation]) -> list[Value]:
    return list(dict.fromkeys(x for item in group for x in item.operands if not x.producer))


def _list_outputs(group: Sequence[Operation]) -> list[Value]:
    return [x for item in group for x in item.results if x.is_used_outside or not x.is_used_inside]


def _list_copies(values: Sequence[Value]) -> list[Tensor]:
    return [x.copy for x in values if x.copy is not None]


def _build_formula(group: Sequence[Operation]) -> StepFormula | None:
    """Return None unless the source is deterministic and reproduces `group` exactly."""
    inputs, outputs = _list_inputs(group), _list_outputs(group)
    is_small = all(x.copy is not None for item in group for x in (*item.operands, *item.results))
    if not (is_small and inputs and len(group) <= MAX_CALL_COUNT):
        return None
    arguments, expected = _list_copies(inputs), _list_copies(outputs)
    try:
        source = _format_source(group, inputs, outputs)
        function = compile_source(source, "formula")
        with torch.random.fork_rng([x.device for x in arguments if x.is_cuda]):
            actual = list_tensors(function(*arguments))
            if trace_function(function, arguments).is_random:
                return None
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    except AssertionError, AttributeError, RuntimeError, TypeError, ValueError:
        return None
    dtypes = {get_dtype_name(x.dtype) for x in (*arguments, *expected)}
    rtol = max(FORMATS[name].rtol for name in dtypes & FORMATS.keys() | {"float64"})
    has_gradient = any(x.requires_grad for x in outputs)
    return StepFormula(source, function, tuple(x.cpu() for x in arguments), has_gradient, rtol)


def _measure_error(group: Sequence[Operation]) -> float:
    """Return the largest relative error of an output, against float64 on the same inputs."""
    inputs, outputs = _list_inputs(group), _list_outputs(group)
    wide = {
        id(value): x.to(widen_dtype(x.dtype, torch.float64))
        for value, x in zip(inputs, _list_copies(inputs), strict=True)
    }
    for operation in group:
        result = execute_promoted(_replace_leaves(operation.call, Value, wide), torch.float64)
        wide.update(zip(map(id, operation.results), list_tensors(result), strict=True))
    pairs = zip(_list_copies(outputs), (wide[id(x)] for x in outputs), strict=True)
    norms = (compute_norms(lambda x, y: [x - y, y], (x.double(), y.double())) for x, y in pairs)
    return max(compute_relative_error(*pair) for pair in norms)


def _format_source(
    group: Sequence[Operation], inputs: Sequence[Value], outputs: Sequence[Value]
) -> str:
    names: dict[Value, str] = {}

    def list_names(value: Value) -> Iterator[str]:
        yield from filter(None, [value.name])
        yield from (f"x{index}" for index in count())

    for value in (*inputs, *(x for operation in group for x in operation.results)):
        used_names = {"torch", "formula", "float", "slice", *names.values()}
        names[value] = next(name for name in list_names(value) if name not in used_names)

    def format_leaf(leaf: object) -> SourceText:
        if isinstance(leaf, Value):
            return SourceText(names[leaf])
        if isinstance(leaf, float):
            return SourceText(float(leaf) if math.isfinite(leaf) else f'float("{leaf}")')
        if isinstance(leaf, torch.device):
            return SourceText(repr(str(leaf)))
        if leaf in (None, ...) or isinstance(leaf, int | str | slice | range | torch.dtype):
            return SourceText(repr(leaf))
        raise TypeError(f"an argument must be a tensor or a literal; got {type(leaf).__name__}")

    lines = ["import torch", "", ""]
    if autocast := group[0].autocast:
        lines.append(f"@torch.autocast({autocast[0]!r}, {autocast[1]})")
    lines.append(f"def formula({', '.join(names[x] for x in inputs)}):")
    for operation in group:
        call = operation.call
        args, kwargs = map_arguments(object, format_leaf, (call.args, call.kwargs))
        arguments = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        expression = _format_call(resolve_name(call.function), arguments)
        lines.append(f"    {', '.join(names[x] for x in operation.results)} = {expression}")
    return "\n".join([*lines, f"    return {', '.join(names[x] for x in outputs)}", ""])


def _format_call(qualified_name: str | None, arguments: Sequence[str]) -> str:
    if qualified_name is None:
        raise TypeError("qualified_name is None; expected a public function of torch")
    match qualified_name.split("."):
        case ["torch", "Tensor", attribute, "__get__"]:
            return f"{arguments[0]}.{attribute}"
        case ["torch", "Tensor", method]:
            return f"{arguments[0]}.{method}({', '.join(arguments[1:])})"
    return f"{qualified_name}({', '.join(arguments)})"
