"""What a function is compared with: a true value, another function's floats, or an integral."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from approx import textbook
from approx.averages.integration import Expectation
from approx.averages.parameters import bind_parameters
from approx.backends.validation import Floats
from approx.dirichlet.training import evidential_loss
from approx.draws import bald
from approx.graph.nodes import Shape, SourceLocation, TraceError
from approx.interpreters.demand import Mask
from approx.interpreters.floats import evaluate_floats
from approx.testing.function_under_test import FunctionUnderTest, get_function_name
from approx.testing.graph_evaluation import GraphEvaluation, stack_columns
from approx.testing.inputs.arguments import CLASSES, Alpha, Logits
from approx.testing.inputs.examples import ExampleSpace
from approx.testing.inputs.space import Sample, Space
from approx.tracing.containers import Container, detect_container
from approx.tracing.recorder import UnresolvedError
from approx.tracing.trace import Trace

QUANTITY_NAMES = (*textbook.QUANTITIES, "evidential_loss", "draws.bald")
TRACED_FRACTION, INTEGRATED_FRACTION = 1 / 4, 1 / 70


class SetupError(ValueError):
    """The check itself cannot be made, which is no finding about the function under test."""


class Precision(NamedTuple):
    """To which true values are computed."""

    rtol: float
    atol: float

    def bind_trace(self, trace: Trace, case_count: int) -> GraphEvaluation:
        return GraphEvaluation(trace.graph, trace.inputs, case_count, *self)


class Reference(NamedTuple):
    """Expected values, with a row for each case. Nothing is expected where they are NaN.

    Attributes
    ----------
    scale
        It is added to the magnitude of a value, to which `rtol` is relative.
    error_bound
        How far the values themselves may be off.
    """

    values: Floats
    shapes: list[Shape]
    is_unresolved: Mask | bool = False
    evaluation: GraphEvaluation | None = None
    trace: Trace | None = None
    scale: Floats | float = 0.0
    error_bound: Floats | float = 0.0

    @property
    def divergences(self) -> tuple[SourceLocation, ...]:
        return self.trace.divergences if self.trace else ()

    def fill_unique_limits(self, mask: Mask) -> Reference:
        """A function that has a value where this one is indeterminate must have the limit."""
        if not (self.evaluation and mask.any()):
            return self
        limits = self.evaluation.compute_unique_limits(mask)
        return self._replace(values=np.where(mask, limits, self.values))

    def may_have_signs(self, mask: Mask, values: Floats) -> Mask:
        if self.evaluation is None:
            return mask
        return mask & ~(self.evaluation.compare_nearby_signs(mask, values) < 0)

    def compute_expected_values(self, actual: Floats) -> Floats:
        """With a limit where both are NaN, and NaN at a pole that may have the sign of `actual`."""
        expected = self.values.copy()
        is_limit = np.isnan(actual) & np.isnan(expected) & ~np.asarray(self.is_unresolved)
        if self.evaluation and is_limit.any():
            expected[is_limit] = self.evaluation.compute_limits(is_limit)[is_limit]
        expected[self.may_have_signs(np.isinf(actual) & (actual == -expected), actual)] = np.nan
        return expected


@dataclass(frozen=True)
class Oracle:
    """`compute` maps a sample, its number of cases and a precision to the reference.

    Attributes
    ----------
    trace_error
        Set if the function could not be traced, so that its floats stand for true values.
    sample_fraction
        Of the requested rows, since some oracles are slow.
    """

    name: str
    compute: Callable[[Sample, int, Precision], Reference]
    function: FunctionUnderTest | None = None
    trace_error: TraceError | None = None
    sample_fraction: float = 1.0
    is_slow: bool = False


def make_traced_oracle(
    name: str,
    function: FunctionUnderTest,
    sample_fraction: float = 1.0,
    trusts_kernels: bool = False,
) -> Oracle:
    def compute(sample: Sample, case_count: int, precision: Precision) -> Reference:
        trace = function.trace_specification(sample)
        evaluation = precision.bind_trace(trace, case_count)
        if trusts_kernels:
            evaluation = evaluation.run_kernels()
        values, is_unresolved = evaluation.compute_values()
        shapes = [node.shape for node in trace.graph.outputs]
        return Reference(values, shapes, is_unresolved, evaluation, trace)

    return Oracle(name, compute, function, sample_fraction=sample_fraction)


def select_oracle(other: str | Callable[..., object], space: Space | ExampleSpace) -> Oracle:
    kinds = [type(x) for x in space.arguments] if isinstance(space, Space) else []
    takes_alpha = kinds == [Alpha] or (not kinds and len(space.default_names) == 1)
    if isinstance(other, Expectation):
        return _make_integral_oracle(other, space)
    if other == "evidential_loss":
        other = evidential_loss
    elif other == "draws.bald":
        other = _define_bald_of_draws(kinds[:1] == [Logits])
    elif not callable(other):
        if other not in textbook.QUANTITIES:
            raise ValueError(
                f"other must be a function or one of {', '.join(QUANTITY_NAMES)}; "
                f"got the unknown quantity {other!r}"
            )
        if not takes_alpha:
            raise ValueError(
                f"inputs must be alpha alone for other={other!r}; got "
                f"{', '.join(space.default_names)}. Pass a function as other"
            )
        return _make_named_oracle(other)
    return _make_function_oracle(other, space.make_probe())


def _make_named_oracle(name: str) -> Oracle:
    definition = FunctionUnderTest(getattr(textbook, name), Container("float64"))
    oracle = make_traced_oracle(name, definition)
    if name != "remainder":
        return oracle

    def compute(sample: Sample, case_count: int, precision: Precision) -> Reference:
        """The remainder has zeros, so its error is relative to |R| + T/(α₀ + 1)."""
        alpha = np.asarray(sample[0], np.float64)
        scale = textbook.taylor_bald(alpha) / (alpha.sum(-1) + 1)
        result = oracle.compute(sample, case_count, precision)
        return result._replace(scale=stack_columns([scale], case_count))

    return Oracle(name, compute, definition)


def _make_function_oracle(other: Callable[..., object], probe: Sample) -> Oracle:
    # In the widest dtype that it takes, no input is rounded again.
    function = FunctionUnderTest(other, detect_container(other, probe))
    try:
        function.evaluate(probe)
        trace = function.trace(probe)
        if trace.is_random:
            raise TraceError("it draws random numbers")
        evaluation = Precision(1e-2, 0).bind_trace(trace, 1).run_kernels()
        evaluate_floats(evaluation.graph, evaluation.inputs)
    except UnresolvedError:
        pass
    except TraceError as error:
        return make_untraced_oracle(function, error)
    except Exception as error:
        raise SetupError(
            f"the reference {get_function_name(other)} raised {error!r}; expected a result"
        ) from error
    return make_traced_oracle(
        get_function_name(other), function, TRACED_FRACTION, trusts_kernels=True
    )


def make_untraced_oracle(function: FunctionUnderTest, trace_error: TraceError) -> Oracle:
    def compute(sample: Sample, case_count: int, _precision: Precision) -> Reference:
        values = function.evaluate(sample)
        return Reference(stack_columns(values, case_count), [x.shape for x in values])

    return Oracle(get_function_name(function.function), compute, function, trace_error)


def _define_bald_of_draws(is_logits: bool) -> Callable[..., object]:
    def draws_bald(*draws: Floats) -> object:
        return bald(np.stack(draws), logits=is_logits)

    return draws_bald


def _make_integral_oracle(definition: Expectation, space: Space | ExampleSpace) -> Oracle:
    def compute(sample: Sample, case_count: int, _precision: Precision) -> Reference:
        try:
            integrals = definition.compute_integrals(*sample)
        except Exception as error:
            raise SetupError(
                f"the reference {definition.__name__} raised {error!r}; expected a result"
            ) from error
        values, errors, magnitudes = (x.reshape(case_count, -1) for x in integrals)
        is_unresolved = np.isnan(values)
        scale = np.nan_to_num(magnitudes - abs(values))
        batch = bind_parameters(definition.distribution.parameters, sample, {})
        shapes = [batch.shape + integrals.value.shape[1:]]
        return Reference(values, shapes, is_unresolved, scale=scale, error_bound=errors)

    if definition.distribution.is_scalar:
        return Oracle(definition.__name__, compute, sample_fraction=TRACED_FRACTION**2)
    has_one_class_count = isinstance(space, Space) and len(space.class_counts) == 1
    fraction = INTEGRATED_FRACTION / (len(CLASSES) if has_one_class_count else 1)
    return Oracle(definition.__name__, compute, sample_fraction=fraction, is_slow=True)
