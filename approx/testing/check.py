"""What the checks share: their options, the search, and the verdict."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from approx import textbook
from approx.graph.nodes import Graph, RealArray, TraceError
from approx.interpreters.deadline import DeadlineExceeded
from approx.testing.comparison import Case, Comparison
from approx.testing.counterexamples import locate_element, make_counterexample
from approx.testing.culprits import (
    Culprit,
    find_backward_culprit,
    find_branch_culprit,
    find_mismatch_culprit,
    find_rounding_culprit,
)
from approx.testing.function_under_test import FunctionUnderTest
from approx.testing.inputs.arguments import LARGE_CLASS_COUNT, Alpha, Argument
from approx.testing.inputs.examples import ExampleSpace, infer_dtype, list_examples
from approx.testing.inputs.space import PROBE_ROW_COUNT, Sample, Space
from approx.testing.oracles import Oracle, make_untraced_oracle
from approx.testing.results import Counterexample, Diagnosis, FormulaCheck
from approx.testing.search import GENERATION_COUNT, Search
from approx.testing.timeouts import describe_expiry, enforce_timeout, validate_timeout
from approx.tracing.containers import Container, DType, detect_container, detect_library
from approx.tracing.jax_arrays import get_default_dtype
from approx.tracing.trace import get_parameter_names

type Inputs = Argument | str | ArrayLike | Sequence[Argument | str | ArrayLike]
"""A domain or its name for each argument, or an example array or tensor for each."""

GRADIENT_RTOL = 1e-8
"""torch's own trigamma, the derivative of digamma, has only nine digits in float64."""
MAX_CONSTANT_COUNT, SAMPLES_PER_LARGE_ROW = 16, 7
MAX_WORK_PER_CLASS = 1000
"""With more array elements for each class, the work is not linear in K, and no large K is tried."""


def validate_tolerances(rtol: float, atol: float) -> None:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and at least 0; got {value}")


@dataclass(frozen=True)
class CheckOptions:
    """As `check_rounding` documents them. The default `rtol` is at least `min_rtol`."""

    inputs: Inputs
    dtype: DType
    rtol: float | None
    atol: float
    alpha_range: tuple[float, float] | None
    classes: int | Sequence[int] | None
    assume: Callable[..., object] | None
    samples: int
    seed: int
    timeout: float
    gradient: bool = False
    min_rtol: float = 0.0

    def __post_init__(self) -> None:
        validate_tolerances(self.rtol or 0, self.atol)
        validate_timeout(self.timeout)
        if self.samples < 1:
            raise ValueError(f"samples must be at least 1; got {self.samples}")

    def prepare(self, fn: Callable[..., object]) -> tuple[FunctionUnderTest, Space | ExampleSpace]:
        """Find the library and the dtype that `fn` takes, and the inputs for that dtype."""
        dtype = self.dtype
        space: Space | ExampleSpace
        if (examples := list_examples(self.inputs)) is None:
            space = Space.parse(self.inputs, self.alpha_range, self.classes, dtype)
        else:
            space = ExampleSpace.parse(examples, dtype is None)
            dtype = infer_dtype(examples) if dtype is None else dtype

        def detect_at(probe: Sample) -> Container:
            container = detect_container(fn, probe, dtype, detect_library(examples), self.gradient)
            is_jax_default = dtype is None and container.library == "jax"
            return container.with_dtype(get_default_dtype() if is_jax_default else None)

        container = detect_at(space.make_probe())
        specialized = space.specialize(container, self.assume)
        if self.assume and not _is_callable_on(fn, container, space.make_probe()):
            # The function may raise wherever the assumption is false.
            container = detect_container(self.assume, space.make_probe(), dtype)
            container = detect_at(space.specialize(container, self.assume).make_probe())
            specialized = space.specialize(container, self.assume)
        dtypes = space.dtypes if isinstance(space, ExampleSpace) else ()
        return FunctionUnderTest(fn, container, self.gradient, dtypes=dtypes), specialized

    def get_rtol(self, dtype_rtol: float) -> float:
        default = max(dtype_rtol, GRADIENT_RTOL * self.gradient, self.min_rtol)
        return default if self.rtol is None else self.rtol


def _is_callable_on(fn: Callable[..., object], container: Container, sample: Sample) -> bool:
    try:
        FunctionUnderTest(fn, container).evaluate(sample)
    except Exception:  # noqa: BLE001
        return False
    return True


@dataclass
class Check:
    """One run of a check. It keeps what it has found, so that a timeout can report that."""

    options: CheckOptions
    name: str
    quantity: str
    dtype: str = "float64"
    rtol: float = math.nan
    comparison: Comparison | None = None
    search: Search | None = None
    parameter_names: list[str] = field(default_factory=list)
    counterexample: Counterexample | None = None
    notes: list[str] = field(default_factory=list)

    def run(
        self,
        fn: Callable[..., object],
        make_oracle: Callable[[FunctionUnderTest, Space | ExampleSpace], Oracle],
    ) -> FormulaCheck:
        try:
            with enforce_timeout(self.options.timeout):
                function, space = self.options.prepare(fn)
                self.dtype = function.container.dtype
                self.rtol = self.options.get_rtol(function.container.format.rtol)
                oracle = make_oracle(function, space)
                try:
                    return self._search_and_diagnose(function, oracle, space)
                except TraceError as error:
                    if oracle.function is function or oracle.function is None:
                        raise
                    # The reference cannot be traced on some branch.
                    return self._search_and_diagnose(
                        function, make_untraced_oracle(oracle.function, error), space
                    )
        except DeadlineExceeded:
            self.notes.append(describe_expiry(self.options.timeout))
            return self._make_result("undecided")

    def _search_and_diagnose(
        self, function: FunctionUnderTest, oracle: Oracle, space: Space | ExampleSpace
    ) -> FormulaCheck:
        self.quantity, probe = oracle.name, space.make_probe()
        is_rowwise = isinstance(space, Space) and all(
            x.is_rowwise(probe, space.make_probe(seed=1)) for x in (function, oracle.function) if x
        )
        self.comparison = comparison = Comparison(
            function, oracle, space, self.rtol, self.options.atol, is_rowwise
        )
        generator = np.random.default_rng(self.options.seed)
        self.parameter_names = get_parameter_names(function.function, space.default_names)
        self.search = search = Search(space, comparison.compare, is_rowwise, generator)
        drawn = []
        if isinstance(space, Space) and not oracle.is_slow:
            drawn = space.draw_each_regime(len(probe[0]), space.find_class_count())
        comparison.calibrate_scales([probe, *(x for x in drawn if len(x[0]) > 1)])
        search.explore_space(
            self.options.samples * oracle.sample_fraction, 0 if oracle.is_slow else GENERATION_COUNT
        )
        if isinstance(space, Space) and not oracle.is_slow:
            search.try_values(_collect_constants([function, oracle.function], probe))
            if not is_rowwise and oracle.function is not function:
                # A batch of one row may be rejected, as by batch normalisation.
                single_row = [x[:1] for x in probe]
                if space.test_assumption(single_row).all():
                    search.try_sample(space.regimes[0], single_row, skips_exceptions=True)
        self._try_large_class_count(comparison, search)
        case = search.worst_case
        if case is None or not case.is_failure:
            return self._make_result(self._diagnose_pass(comparison))
        if case.is_wrong and isinstance(space, Space) and space.test_assumption(probe).all():
            # A wrong formula is best shown where rounding plays no part.
            moderate = max(comparison.compare(probe), key=lambda x: x.rank)
            case = (
                moderate if moderate.rank[:3] >= case.rank[:3] and not function.gradient else case
            )
        case = search.shrink(case)
        self.counterexample = make_counterexample(function, self.parameter_names, case, is_rowwise)
        diagnosis = self._diagnose_failure(comparison, case)
        return self._make_result(diagnosis, self._find_culprit(comparison, case, diagnosis))

    def _try_large_class_count(self, comparison: Comparison, search: Search) -> None:
        space, oracle = comparison.space, comparison.oracle
        if self.options.classes is not None or not isinstance(space, Space) or oracle.is_slow:
            return
        # A comparison of two functions has four times the samples by default.
        fraction = 1 if oracle.function is comparison.function else 1 / 4
        regimes = space.regimes[: int(self.options.samples * fraction) // SAMPLES_PER_LARGE_ROW]
        if not regimes or len(space.class_counts) == 1 or comparison.statistics.has_major_failure:
            return
        if (worst := search.worst_case) is None or worst.problem:
            return
        class_count = space.class_counts[-1]
        sample = replace(space, class_counts=[class_count]).make_probe()
        for function in (comparison.function, oracle.function):
            try:
                steps = function.trace_specification(sample).graph.schedule if function else []
            except Exception:  # noqa: BLE001 - its work is then unknown
                continue
            work = sum(node.size for node, _, _ in steps)
            if work > MAX_WORK_PER_CLASS * class_count * PROBE_ROW_COUNT:
                self.notes.append(f"K stops at {class_count}, since the work grows faster than K.")
                return
        for regime in regimes:
            search.try_random_points(regime, 1, LARGE_CLASS_COUNT)

    def _diagnose_pass(self, comparison: Comparison) -> Diagnosis:
        statistics = comparison.statistics
        if not (
            statistics.compared_count or statistics.invalid_count or statistics.unresolved_count
        ):
            self.notes.append("No input satisfied the assumption.")
        is_reference_coarse = statistics.max_reference_error > self.rtol
        if is_reference_coarse:
            self.notes.append(
                f"The error of {self.quantity} itself, up to {statistics.max_reference_error:.1e}, "
                "is too large to tell at this rtol."
            )
        if statistics.compared_count and not statistics.has_value_in_range:
            self.notes.append(f"Every true value lies outside the range of {self.dtype}.")
        examples = comparison.space.examples if isinstance(comparison.space, ExampleSpace) else []
        if examples and not _has_nan(examples) and _has_nan(comparison.function.evaluate(examples)):
            self.notes.append("The result for the example is NaN, in exact arithmetic too.")
            return "undecided"
        is_mostly_valid = statistics.compared_count > statistics.invalid_count
        has_evidence = is_mostly_valid and statistics.has_value_in_range
        is_decided = has_evidence and not (is_reference_coarse or statistics.unresolved_count)
        return "correct" if is_decided else "undecided"

    def _diagnose_failure(self, comparison: Comparison, case: Case) -> Diagnosis:
        if case.problem:
            return "wrong" if case.is_wrong else "undecided"
        if comparison.oracle.trace_error:
            return "undecided"
        if case.is_wrong:
            return "wrong"
        return "undecided" if comparison.statistics.trace_error else "unstable"

    def _find_culprit(
        self, comparison: Comparison, case: Case, diagnosis: Diagnosis
    ) -> Culprit | None:
        function, other = comparison.function, comparison.oracle.function
        if case.problem or diagnosis == "undecided":
            return None
        sample, output_index, flat_index = locate_element(function, case)
        try:
            if diagnosis == "wrong" and other is not function:
                if other is None:
                    return None
                probe = comparison.split_cases(comparison.space.make_probe())[0]
                return find_mismatch_culprit(function.trace_with_values(probe), other.trace(probe))
            trace = function.trace_with_values(sample)
            if diagnosis == "wrong" and not math.isnan(case.actual):
                return find_backward_culprit(trace, output_index)
            if trace.is_random:
                return None
            if branch := find_branch_culprit(function.trace_specification(sample)):
                return branch
            culprit = find_rounding_culprit(
                trace, output_index, flat_index, function.container.format
            )
        except TraceError:
            return None
        return replace(culprit, cure=_find_our_function(comparison))

    def _make_result(self, diagnosis: Diagnosis, culprit: Culprit | None = None) -> FormulaCheck:
        result = FormulaCheck(self.name, self.quantity, self.dtype, self.rtol, diagnosis, {})
        if not (self.comparison and self.search):
            return replace(result, notes=tuple(self.notes))
        statistics, worst = self.comparison.statistics, self.search.worst_case
        if worst and worst.is_failure:
            cases = self.search.worst_cases.values()
            is_major = statistics.has_major_failure or any(case.is_major for case in cases)
            result = replace(result, severity="major" if is_major else "minor")
        if result.severity == "minor":
            # A search with that atol finds a somewhat larger gap.
            atol = float(f"1e{math.ceil(math.log10(4 * statistics.max_failing_gap))}")
            self.notes.append(f"No large error was found; atol={atol:g} would pass.")
            result = replace(result, passing_atol=atol)
        return replace(
            result,
            worst_errors=self.search.worst_errors,
            counterexample=self.counterexample,
            culprit=culprit,
            notes=(*_describe_limits(self.comparison), *self.notes),
            trials=self.search.trials,
            parameter_names=self.parameter_names,
        )


def _has_nan(arrays: Sequence[RealArray]) -> bool:
    return any(np.isnan(x).any() for x in arrays)


def _collect_constants(functions: Sequence[FunctionUnderTest | None], probe: Sample) -> list[float]:
    """The numbers in the code, since thresholds and narrow features lie at them."""
    constants: dict[float, None] = {}
    for function in filter(None, functions):
        with suppress(Exception):
            trace = replace(function, runs_backward=False).trace(probe)
            constants |= dict.fromkeys(_list_scalar_constants(trace.graph))
            if function.gradient and trace.has_custom_backward:
                constants |= dict.fromkeys(_list_scalar_constants(function.trace(probe).graph))
    return [x for x in constants if math.isfinite(x) and x not in (-1, 0, 1)][:MAX_CONSTANT_COUNT]


def _list_scalar_constants(graph: Graph) -> list[float]:
    values = (x.attributes["value"] for x in graph.nodes if x.op == "constant")
    return [float(x.item()) for x in values if x.size == 1]


def _describe_limits(comparison: Comparison) -> list[str]:
    """What was excused, or could not be judged."""
    statistics, oracle, notes = comparison.statistics, comparison.oracle, []
    if oracle.trace_error:
        notes.append(
            f"The floats of {oracle.name} were compared, not its true values: {oracle.trace_error}"
        )
    if statistics.trace_error:
        notes.append(f"It was compared only by its floats: {statistics.trace_error}")
    notes += [
        f"At some inputs, exact arithmetic takes another branch than floating point at {location}: "
        f"{location.source}"
        for location in statistics.divergences
    ]
    if statistics.excused_count:
        notes.append(
            f"For {statistics.excused_count:,} ill-conditioned results a larger error was excused, "
            "since rounding the inputs would move the true value as far."
        )
    if statistics.invalid_count:
        notes.append(f"For {statistics.invalid_count:,} results no true value exists.")
    if statistics.unresolved_count:
        cause = f": {statistics.unresolved_error}" if statistics.unresolved_error else "."
        notes.append(
            f"For {statistics.unresolved_count:,} results the true value is unresolved{cause}"
        )
    return notes


def _find_our_function(comparison: Comparison) -> str | None:
    """One of ours that has the same true values."""
    space = comparison.space
    if comparison.function.container.library == "jax":
        return None  # JAX can neither compile nor differentiate ours.
    if not isinstance(space, Space) or [type(x) for x in space.arguments] != [Alpha]:
        return None
    probe = space.make_probe()
    values = comparison.oracle.compute(probe, 1, comparison.precision)
    if values.shapes[0] != probe[0].shape[:1]:
        return None
    for name in textbook.QUANTITIES:
        with np.errstate(all="ignore"):
            if np.allclose(
                values.values[0, : len(probe[0])], getattr(textbook, name)(probe[0]), 1e-6, 0
            ):
                return f"`approx.{name}`, which computes this"
    return None
