"""A user's predicate on one sample: its truth in floating point and in exact arithmetic."""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from approx.backends.validation import Floats
from approx.graph.composites import substitute
from approx.graph.nodes import Graph, make_constant
from approx.interpreters.exact import MIN_FLOAT64_RTOL, evaluate_exact
from approx.interpreters.floats import evaluate_floats
from approx.testing.culprits import Culprit, find_branch_culprit, find_rounding_culprit
from approx.testing.function_under_test import FunctionUnderTest
from approx.testing.inputs.space import Sample
from approx.testing.margins import COMPARISON_SYMBOLS, Margins
from approx.tracing.recorder import UnresolvedError
from approx.tracing.trace import Trace, trace_function

CONSTANT_RTOL = 2.0**-50


class Outcome(IntEnum):
    """From best to worst."""

    TRUE = 0
    UNRESOLVED = 1
    UNSTABLE = 2
    WRONG = 3


@dataclass(frozen=True)
class Predicate:
    """A sample is false if any element of the result is."""

    function: FunctionUnderTest
    rtol: float
    atol: float

    def validate_results(self, sample: Sample) -> None:
        self.function.evaluate(sample)
        trace = self.function.trace(sample)
        if (dtypes := {x.dtype for x in trace.graph.outputs}) != {"bool"}:
            raise ValueError(
                "predicate must return booleans, as `score(alpha) >= 0` does; "
                f"got {', '.join(sorted(dtypes))}"
            )
        if trace.is_random:
            raise ValueError("predicate must be deterministic; got one that draws random numbers")

    def measure_margins(self, sample: Sample) -> Floats:
        """They only guide a search, so Python's branches may be those of floating point."""
        trace = trace_function(self.function, self.function.convert(sample))
        return self._make_margins(trace).measure_rows(trace.inputs, len(sample[0]))

    def is_false_in_floats(self, sample: Sample) -> bool:
        if all(x.all() for x in self.function.evaluate(sample)):
            return False
        if not (self.rtol or self.atol):
            return True
        margins = self._make_margins(trace := self.function.trace_with_values(sample))
        return not margins.is_excused(_replay_floats(margins.terms, trace))

    def classify_sample(self, sample: Sample) -> Outcome:
        try:
            trace = self.function.trace(sample)
        except UnresolvedError:
            return Outcome.UNRESOLVED
        outputs = evaluate_exact(trace.graph, trace.inputs, MIN_FLOAT64_RTOL)
        if any((x.values == 0).any() for x in outputs):
            margins = self._make_margins(trace)
            terms = [x.values for x in evaluate_exact(margins.terms, trace.inputs)]
            if not margins.is_excused(terms, CONSTANT_RTOL):
                return Outcome.WRONG
        if any(np.isnan(x.values).any() for x in outputs):
            return Outcome.UNRESOLVED
        return Outcome.UNSTABLE if self.is_false_in_floats(sample) else Outcome.TRUE

    @np.errstate(all="ignore")
    def explain_failure(
        self, sample: Sample, outcome: Outcome
    ) -> tuple[str | None, Culprit | None]:
        """The comparison that fails, with its values, and if it is unstable the culprit."""
        is_wrong = outcome is Outcome.WRONG
        trace = self.function.trace(sample) if is_wrong else self.function.trace_with_values(sample)
        margins = self._make_margins(trace)
        exact = [x.values for x in evaluate_exact(margins.terms, trace.inputs)]
        floats = exact if is_wrong else _replay_floats(margins.terms, trace)
        # `isclose` has an equality as well as the comparison that matters.
        conditions = sorted(enumerate(margins.conditions), key=lambda x: x[1].node.op == "equal")
        for number, condition in conditions:
            node, truth = condition.node, exact[3 * number]
            is_failing = truth != (condition.expected if is_wrong else floats[3 * number])
            if margins.is_decided_by_python and is_wrong:
                is_failing = truth == 0
            if not is_failing.any():
                continue
            index, is_comparison = int(is_failing.argmax()), condition.is_comparison
            sides = slice(3 * number + 1, 3 * number + 3)
            true_sides, float_sides = (
                [np.broadcast_to(x, node.shape).flat[index].item() for x in terms[sides]]
                for terms in (exact, floats)
            )
            description = None
            if is_comparison:
                symbol = f" {COMPARISON_SYMBOLS[node.op]} "
                true_text, float_text = (
                    symbol.join(map(repr, x)) for x in (true_sides, float_sides)
                )
                suffix = "" if is_wrong else f", and in floating point {float_text}"
                description = f"In exact arithmetic it compares {true_text}{suffix}."
            if is_wrong:
                return description, None
            # The comparison only shows the error, which arose in one of its operands.
            errors = np.where(
                np.equal(float_sides, true_sides), 0, abs(np.subtract(float_sides, true_sides))
            )
            operand = node.inputs[errors.argmax() if is_comparison else 0]
            while operand not in trace.observed and operand.op in ("absolute", "cast"):
                operand = operand.inputs[0]
            positions = np.broadcast_to(np.arange(operand.size).reshape(operand.shape), node.shape)
            graph = trace.graph.with_outputs([operand])
            inner = replace(trace, graph=graph, results=_replay_floats(graph, trace))
            limits = self.function.container.format
            return description, find_rounding_culprit(inner, 0, int(positions.flat[index]), limits)
        return None, None if is_wrong else find_branch_culprit(self.function.trace(sample))

    def _make_margins(self, trace: Trace) -> Margins:
        return Margins(trace.graph, self.rtol, self.atol)


def _replay_floats(graph: Graph, trace: Trace) -> list[Floats]:
    """The outputs from the results that the libraries really gave."""
    observed = {node: make_constant(values) for node, values in trace.observed.items()}
    return evaluate_floats(graph.with_outputs(substitute(graph.outputs, observed)), trace.inputs)
