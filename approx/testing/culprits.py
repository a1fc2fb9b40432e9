"""The operation that contributes most to the error of a result."""

import math
import operator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from flint import arb

from approx.backends.validation import Floats
from approx.graph.composites import substitute
from approx.graph.nodes import Graph, Node, SourceLocation, make_parameter, sort_topologically
from approx.interpreters.ball_arithmetic import ZERO, BallArithmetic, Balls
from approx.interpreters.balls import evaluate_balls, to_balls, to_floats
from approx.interpreters.demand import Mask, propagate_demand
from approx.interpreters.exact import PRECISIONS, evaluate_exact
from approx.testing.function_under_test import convert_to_floats
from approx.tracing.containers import FORMATS, Format
from approx.tracing.trace import Trace

type FaultKind = Literal["rounding", "overflow", "underflow", "nan", "branch", "mismatch"]
MATCH_RTOL = 1e-9


@dataclass(frozen=True)
class Culprit:
    """The operation at fault.

    Attributes
    ----------
    digits_lost
        Set if `kind` is `rounding`.
    cure
        Set if a function in `approx` computes the same value.
    kind
        `rounding`, `overflow`, `underflow`, `nan` or `branch`; or `mismatch`, for the line at
        which a wrong formula diverges from the reference.
    """

    file: str
    line: int
    operation: str
    digits_lost: float | None = None
    cure: str | None = None
    kind: FaultKind = "mismatch"

    @property
    def source(self) -> str:
        return SourceLocation(self.file, self.line).source

    @property
    def description(self) -> str:
        descriptions = {
            "rounding": f"loses {self.digits_lost or 0:.1f} digits",
            "overflow": "overflows",
            "underflow": "underflows",
            "nan": "gives NaN",
            "branch": "differs from that of exact arithmetic",
            "mismatch": "is where the two formulas diverge",
        }
        return f"{self.operation} {descriptions[self.kind]}"

    def __str__(self) -> str:
        lines = [
            f"{self.file}:{self.line}: {self.description}",
            f"    {self.source}" * bool(self.source),
        ]
        return "\n".join(filter(None, [*lines, self.cure and f"Try {self.cure}."]))


class ErrorPathNode(NamedTuple):
    """An element on the path by which the error reached the result."""

    node: Node
    flat_index: int
    digits_lost: float


def _select_element(node: Node, flat_index: int) -> Mask:
    return (np.arange(node.size) == flat_index).reshape(node.shape)


class ErrorAnalysis:
    """The floating-point and the true value of each library operation that one element needs."""

    def __init__(self, trace: Trace, output: Node, flat_index: int) -> None:
        self.trace, self.observed = trace, trace.observed
        graph, masks = trace.graph.with_outputs([output]), [_select_element(output, flat_index)]
        demand = propagate_demand(graph, masks)
        nodes = [x for x in demand if x in self.observed or x.op == "parameter" or x is output]
        for self.precision in PRECISIONS[:-1]:
            balls = evaluate_balls(
                graph.with_outputs(nodes), trace.inputs, self.precision, [demand[x] for x in nodes]
            )
            self.true_values = dict(zip(nodes, balls, strict=True))
            result = self.true_values[output].item(flat_index)
            if result.is_nan() or result.rel_accuracy_bits() > 64:
                break
        self.arithmetic = BallArithmetic(self.precision)

    def list_operands(self, node: Node) -> list[Node]:
        """What the library's operation was given, past the inner nodes of its rule."""
        stack, visited = list(node.operands), set(node.operands)
        while stack:
            if (operand := stack.pop()) not in self.true_values:
                stack += (new := set(operand.operands) - visited)
                visited |= new
        return sorted(visited & self.true_values.keys(), key=lambda x: x.serial)

    def measure_error(self, value: arb, true_value: arb) -> float:
        """Relative, and at most 1, since no digit is then correct."""
        if value == true_value or (
            value.is_zero() and true_value.contains(ZERO) and true_value.is_finite()
        ):
            return 0.0
        difference = self.arithmetic.call(operator.sub, value.mid(), true_value.mid())
        error = abs(float(self.arithmetic.call(operator.truediv, difference, true_value.mid())))
        return min(error, 1.0) if error == error and value.is_finite() else 1.0

    def measure_element_error(self, node: Node, flat_index: int) -> float:
        if node not in self.observed:
            return 0.0
        value = arb(float(self.observed[node].flat[flat_index]))
        return self.measure_error(value, self.true_values[node].item(flat_index))

    def find_worst_operand(self, node: Node, flat_index: int) -> tuple[float, Node, int] | None:
        """The error that the element would have if only one operand were inexact.

        Also returns that operand, and its element with the largest error.
        """
        operands, masks = self.list_operands(node), [_select_element(node, flat_index)]
        parameters = [make_parameter("operand", x.shape, x.dtype) for x in operands]
        outputs = substitute([node], dict(zip(operands, parameters, strict=True)))
        graph = Graph(tuple(parameters), tuple(outputs))
        demand, true_value = propagate_demand(graph, masks), self.true_values[node].item(flat_index)
        candidates = []
        for operand, parameter in zip(operands, parameters, strict=True):
            if operand not in self.observed or not (mask := demand[parameter]).any():
                continue
            floats = to_balls(self.observed[operand], mask)
            if true_value.is_nan():
                is_nan = mask & np.isnan(self.observed[operand])
                candidates.append((float(is_nan.any()), operand, int(is_nan.argmax())))
                continue
            inputs = [floats if x is operand else self.true_values[x] for x in operands]
            result = evaluate_balls(graph, inputs, self.precision, masks)[0].item(flat_index)
            gaps = self._measure_gaps(floats[mask], self.true_values[operand][mask])
            worst_index = int(np.flatnonzero(mask)[gaps.argmax()])
            candidates.append((self.measure_error(result, true_value), operand, worst_index))
        return max(candidates, key=lambda candidate: candidate[0], default=None)

    def _measure_gaps(self, values: Balls, true_values: Balls) -> Floats:
        gaps = abs(to_floats(self.arithmetic.call(np.subtract, values, true_values)))
        is_equal = [x == y for x, y in zip(values, true_values, strict=True)]
        return np.where(is_equal, -1, np.nan_to_num(gaps, nan=np.inf))


@np.errstate(all="ignore")
def find_rounding_culprit(
    trace: Trace, output_index: int, flat_index: int, format: Format
) -> Culprit:
    """Follow the operands with the largest effect, and return the step that loses most digits.

    An inaccurate operation is therefore not reported unless it affects the result. `trace` must
    have observed values.
    """
    node = trace.graph.outputs[output_index]
    trace.observed.setdefault(node, np.asarray(convert_to_floats([trace.results[output_index]])[0]))
    analysis, path = ErrorAnalysis(trace, node, flat_index), []
    while True:
        error = analysis.measure_element_error(node, flat_index)
        worst = analysis.find_worst_operand(node, flat_index)
        inherited = worst if worst and worst[0] >= error / 10 > 0 else None
        previous_error = analysis.measure_element_error(*inherited[1:]) if inherited else 0
        digits_lost = math.log10(max(error, 1e-300) / max(previous_error, format.epsilon / 2))
        path.append(ErrorPathNode(node, flat_index, digits_lost))
        if not inherited:
            break
        _, node, flat_index = inherited
    kinds = [_classify_fault(analysis, step, format) for step in path]
    position = int(np.argmax([step.digits_lost for step in path]))
    step, kind = path[position], kinds[position]
    digits = max(step.digits_lost, 0) if kind == "rounding" else None
    return Culprit(*step.node.source_location, digits, None, kind)


def _classify_fault(analysis: ErrorAnalysis, step: ErrorPathNode, format: Format) -> FaultKind:
    value = float(analysis.observed[step.node].flat[step.flat_index])
    true_value = analysis.true_values[step.node].item(step.flat_index)
    limits = FORMATS.get(step.node.dtype, format)
    is_integer_overflow = (
        "int" in step.node.dtype
        and step.node.dtype != "int"
        and abs(float(true_value)) > np.iinfo(step.node.dtype).max
    )
    if is_integer_overflow or (math.isinf(value) and abs(float(true_value)) >= limits.largest):
        return "overflow"
    is_tiny = abs(value) < limits.tiny and abs(float(true_value)) < limits.tiny
    if is_tiny and not true_value.contains(ZERO):
        return "underflow"
    if math.isinf(value) and step.node.op not in ("log", "log1p", "divide", "arctanh", "logit"):
        return "overflow"
    return "nan" if math.isnan(value) else "rounding"


def find_mismatch_culprit(trace: Trace, reference: Trace) -> Culprit | None:
    """The first value that the reference never has, after which no value of the two is equal."""
    outputs = trace.graph.outputs
    nodes = [x for x in sort_topologically(outputs) if x in trace.observed and x.is_varying]
    others = sort_topologically(reference.graph.outputs, expand_composites=True)

    def compute_magnitudes(source: Trace, selected: list[Node]) -> list[Floats]:
        graph = source.graph.with_outputs(selected)
        outputs = evaluate_exact(graph, source.inputs, MATCH_RTOL / 10, 1e-300)
        return [abs(x.values).ravel() for x in outputs]

    values = compute_magnitudes(trace, nodes)
    ordered = np.unique(np.concatenate(compute_magnitudes(reference, others)))

    def is_known(item: Floats) -> bool:
        above = np.searchsorted(ordered, item * (1 - MATCH_RTOL)).clip(max=len(ordered) - 1)
        return bool(np.isclose(ordered[above], item, MATCH_RTOL, 0).all())

    # A value that only repeats an earlier one, as log(exp(x)) does, shows no later agreement.
    shared, seen, has_diverged = [], set[bytes](), False
    for node, item in zip(nodes, values, strict=True):
        key = np.round(np.log(np.fmax(item, 1e-300)), 6).tobytes()
        if node not in outputs and node.dtype != "bool":
            if not is_known(item):
                has_diverged = True
            elif not (has_diverged and key in seen):
                shared.append(node)
        seen.add(key)
    matched = set(sort_topologically(shared))
    divergent = [node for node in nodes if node not in matched]
    return Culprit(*divergent[0].source_location) if divergent and shared else None


def find_branch_culprit(trace: Trace) -> Culprit | None:
    """The first Python branch that floating point decides otherwise than exact arithmetic."""
    return next((Culprit(*x[:2], "the branch", kind="branch") for x in trace.divergences), None)


def find_backward_culprit(trace: Trace, output_index: int) -> Culprit | None:
    """The last line of a custom backward pass that a wrong gradient depends on."""
    nodes = sort_topologically([trace.graph.outputs[output_index]])
    locations = (node.source_location for node in reversed(nodes))
    custom = (x for x in locations if x.line and "in the gradient of" not in x.operation)
    location = next(custom, None) if trace.has_custom_backward else None
    return location and Culprit(*location)
