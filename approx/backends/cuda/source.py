"""Generate the source of a kernel, by running a formula on C++ expressions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from string import Template
from typing import NamedTuple

from approx.backends.calls import Call, HeadOutput, clamp_gradient_at_zero
from approx.backends.cuda.expressions import Expression, FunctionBody, format_operand
from approx.backends.rows import DOUBLE, SINGLE, Precision

BLOCK_SIZE, WARP_SIZE = 128, 32
REGISTERS_PER_MULTIPROCESSOR = 1 << 16
BASE_REGISTERS, REGISTERS_PER_CLASS = 36, 2.5
"""A thread's budget in float32. A lower one runs more threads at once, until registers spill."""
PREFERRED_CLASSES_PER_THREAD = {SINGLE: 16, DOUBLE: 8}
MAX_CLASSES_IN_REGISTERS = {SINGLE: 32, DOUBLE: 8}
"""Per thread. A wider row is read again in each pass."""


class KernelSpec(NamedTuple):
    """All that is constant in one kernel."""

    call: Call
    class_count: int
    is_float32: bool
    is_dense: bool
    """Whether the first input is contiguous."""
    gradient_index: int | None = None
    """The input to differentiate with respect to; None computes the values."""
    gradient_limit: float = 0.0

    @property
    def precision(self) -> Precision:
        return SINGLE if self.is_float32 and self.call.family.supports_float32 else DOUBLE

    @property
    def group_size(self) -> int:
        """The number of threads that share a row."""
        # In a strided layout, adjacent rows are usually the adjacent addresses.
        limits = PREFERRED_CLASSES_PER_THREAD if self.is_dense else MAX_CLASSES_IN_REGISTERS
        return min(WARP_SIZE, 1 << ((self.class_count - 1) // limits[self.precision]).bit_length())

    @property
    def min_resident_blocks(self) -> int:
        """Blocks per multiprocessor, which caps the registers of a thread."""
        held = min(self.class_count / self.group_size, MAX_CLASSES_IN_REGISTERS[self.precision])
        registers = (BASE_REGISTERS + REGISTERS_PER_CLASS * held) * self.precision.bits / 32
        return int(REGISTERS_PER_MULTIPROCESSOR / BLOCK_SIZE / registers)


class ThreadRows:
    """Emits the loops of one thread over its classes of one row."""

    def __init__(self, spec: KernelSpec, precision: Precision) -> None:
        self.precision, self.is_single, self.body = precision, spec.is_float32, FunctionBody()
        self.body.lines.append(f"using T = {'float' if precision == SINGLE else 'double'};")
        self.classes, self._scale = self.make_constant(spec.class_count), self.make_constant(1.0)
        self._call = spec.call
        capacity = spec.group_size * MAX_CLASSES_IN_REGISTERS[precision]
        self._is_unrolled = precision == spec.precision and spec.class_count <= capacity
        self._sum_type = "InterleavedSum<T>" if self._is_unrolled else "CompensatedSum<T>"
        self._label = self.body.declare("T(row.arguments.second.get(row.index, 0))")
        if self._is_unrolled:
            self._load_registers()

    def make_constant(self, number: float) -> Expression:
        return self.body.declare(format_operand(number))

    def split_maximum(self, scale: Expression) -> tuple[Expression, Expression, Expression]:
        self.body.lines.append(f"{self._scale.name} = {scale.name};")
        split = self.body.declare(f"Split<T, {self._sum_type}>()").name
        with self.iterate_classes() as alpha:
            self.body.lines.append(f"{split}.add(i, {alpha.name});")
        self.body.lines.append(f"{split}.reduce_over_group(row);")
        minimum, top, rest = (self.body.declare(f"{split}.{x}") for x in ("least", "top", "rest"))
        return minimum, top, rest

    def sum(
        self, compute_terms: Callable[[Expression], Sequence[Expression]]
    ) -> Sequence[Expression]:
        loop_start, sums = len(self.body.lines), []
        with self.iterate_classes() as alpha:
            for term in compute_terms(alpha):
                sums.append(self.body.declare(f"{self._sum_type}()", loop_start).name)
                self.body.lines.append(f"{sums[-1]}.add(i, {term.name});")
        return [self.body.declare(f"sum_over_group(row, {name}.get_total())") for name in sums]

    def get_second_input(self) -> Expression:
        return self.body.declare("T(row.arguments.second.get(row.index, k))")

    def is_label(self) -> Expression:
        return self.body.declare(f"{self._label.name} - T(row.get_lane()) == T(i * GROUP_SIZE)")

    def get_evidence(self) -> Expression:
        return self.head_output.evidence

    def choose_branch(
        self,
        condition: Expression,
        fast_path: Callable[[], Sequence[Expression]],
        general_path: Callable[[], Sequence[Expression]],
    ) -> Sequence[Expression]:
        branch_start, results = len(self.body.lines), list[Expression]()
        for header, branch in ((f"if ({condition.name})", fast_path), ("else", general_path)):
            with self.body.open_block(header):
                values = branch()
                results = results or [self.body.declare("T()", branch_start) for _ in values]
                self.body.lines += [
                    f"{x.name} = {y.name}; // Keeps {condition.name} live."
                    for x, y in zip(results, values, strict=True)
                ]
        return results

    def align_exponent(self, x: Expression, target: Expression) -> tuple[Expression, Expression]:
        exponent = self.body.declare("T()")
        operands = f"{x.name}, {target.name}, {exponent.name}"
        return exponent, self.body.declare(f"align_exponent({operands})")

    @contextmanager
    def iterate_classes(self) -> Iterator[Expression]:
        """Open a loop, set `head_output` for its class k, and yield scale·αₖ."""
        with self._open_loop():
            if self._is_unrolled:
                fields = (Expression(self.body, f"{name}[i]") for name in HeadOutput._fields)
                self.head_output = HeadOutput(*fields)
            else:
                self.head_output = self._load_class()
            yield self.head_output.alpha * self._scale

    def _load_registers(self) -> None:
        self.body.lines += [f"T {name}[CLASSES_PER_THREAD];" for name in HeadOutput._fields]
        with self._open_loop():
            for name, value in self._load_class()._asdict().items():
                self.body.lines.append(f"{name}[i] = {format_operand(value)};")

    def _load_class(self) -> HeadOutput:
        return self._call.apply_head(self, self.body.declare("T(row.load_first(k))"))

    @contextmanager
    def _open_loop(self) -> Iterator[None]:
        pragma = '_Pragma("unroll")' if self._is_unrolled else '_Pragma("unroll 2")'
        with self.body.open_block(f"{pragma} for (int i = 0; i < CLASSES_PER_THREAD; i++)"):
            self.body.lines += [
                "int k = i * GROUP_SIZE + row.get_lane();",
                "if (i >= CLASS_COUNT / GROUP_SIZE && k >= CLASS_COUNT) break;",
            ]
            yield


def generate_source(spec: KernelSpec) -> str:
    """A row that is invalid in float32 arithmetic is computed again in float64."""
    is_gradient = spec.gradient_index is not None
    template = Template(files(__package__).joinpath("kernel.cu").read_text(encoding="utf-8"))
    outputs = [f"output_{i}" for i in range(1 if is_gradient else len(spec.call.options))]
    has_fallback = spec.precision == SINGLE
    return template.substitute(
        stored_type="float" if spec.is_float32 else "double",
        class_count=spec.class_count,
        output_count=len(outputs),
        outputs=", ".join(outputs),
        output_parameters=", ".join(f"Stored* {name}" for name in outputs),
        block_size=BLOCK_SIZE,
        group_size=spec.group_size,
        min_resident_blocks=spec.min_resident_blocks,
        is_dense=int(spec.is_dense),
        is_gradient=int(is_gradient),
        primary_formula=_emit_formula(spec, spec.precision),
        fallback_formula=_emit_formula(spec, DOUBLE) if has_fallback else "return false;",
    )


def _emit_formula(spec: KernelSpec, precision: Precision) -> str:
    rows = ThreadRows(spec, precision)
    if spec.gradient_index is None:
        _emit_values(rows, spec.call)
    else:
        _emit_gradient(rows, spec.call, spec.gradient_index, spec.gradient_limit)
    return "\n".join([*rows.body.get_live_lines(), "return true;"])


def _emit_values(rows: ThreadRows, call: Call) -> None:
    valid, values = call.family.formula(rows, *call.options)
    rows.body.lines.append(f"if (!{valid.name}) return false;")
    with rows.body.open_block("if (row.get_lane() == 0)"):
        for index, value in enumerate(values):
            rows.body.lines.append(f"row.arguments.outputs[{index}][row.index] = {value.name};")


def _emit_gradient(rows: ThreadRows, call: Call, input_index: int, limit: float) -> None:
    weights = {
        name: rows.body.declare(f"T(row.arguments.weights.get(row.index, {index}))")
        for index, name in enumerate(call.options)
    }
    valid, compute_gradient = call.family.gradients[input_index](rows, weights)
    rows.body.lines.append(f"if (!{valid.name}) return false;")
    with rows.iterate_classes() as alpha:
        gradient = compute_gradient(alpha)
        if rows.precision == DOUBLE:
            gradient = clamp_gradient_at_zero(gradient, alpha, limit)
        if input_index == 0:
            gradient *= rows.head_output.derivative
        rows.body.lines.append(f"row.gradient[k] = {gradient.name};")
