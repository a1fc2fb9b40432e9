"""Replacing an unstable function with a stable one, as verified source."""

import math
import re
import textwrap
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from approx.interpreters.deadline import DeadlineExceeded
from approx.repair.formulas import LiftedFormula, lift_function
from approx.repair.layouts import UnsupportedError
from approx.repair.modules import compile_source, get_original_source
from approx.repair.objective import Objective
from approx.repair.search import Candidate, RepairSearch
from approx.testing.check import CheckOptions, Inputs
from approx.testing.function_under_test import FunctionUnderTest, get_function_name
from approx.testing.inputs.examples import ExampleSpace
from approx.testing.inputs.space import Sample, Space, concatenate_samples
from approx.testing.repair_results import FormulaRepair, RepairStatus
from approx.testing.repair_samples import BatchBuilder, draw_samples, list_domains
from approx.testing.repair_verification import (
    MAX_COUNTEREXAMPLE_COUNT,
    Verification,
    get_remaining_time,
    list_counterexamples,
    run_check,
    verify_repair,
)
from approx.testing.results import FormulaCheck
from approx.testing.timeouts import describe_expiry, enforce_timeout
from approx.tracing.containers import DType

DEFAULT_TIMEOUT = 120.0
ATTEMPT_COUNT, SEARCH_TIME_FRACTION = 4, 0.5
MAX_FAILURE_RATIO = 0.9
"""A partial repair fails on fewer inputs than this many times the original's."""
TIMED_ELEMENT_COUNT = 50_000


def repair_formula(
    fn: Callable[..., object],
    dtype: DType = None,
    gradient: bool = False,
    *,
    inputs: Inputs = "alpha",
    assume: Callable[..., object] | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    alpha_range: tuple[float, float] | None = None,
    classes: int | Sequence[int] | None = None,
    samples: int = 50,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
) -> FormulaRepair:
    """Write a version of `fn` that has the same true values and passes `check_rounding`.

    The operations with the largest local error are rewritten by identities, by series and in a
    wider dtype. The cheapest candidate that passes becomes source. That source is compiled, traced
    and compared with the true value of `fn`, on new inputs and on both sides of each threshold.

    Parameters
    ----------
    fn
        A NumPy, SciPy, torch or JAX function.
    dtype, gradient, inputs, assume, rtol, atol, alpha_range, classes, samples, seed
        As in `check_rounding`. The repair is made and verified for this domain only.
    timeout
        In seconds, for the search and the checks together. A repair that is not verified in that
        time does not pass.

    Returns
    -------
    FormulaRepair
        With the source, the compiled function and the errors before and after.

    Raises
    ------
    TraceError
        If the function has no `true_value`.

    Examples
    --------
    >>> from approx.testing import Reals
    >>> def gap(x):
    ...     return np.sqrt(x + 1) - np.sqrt(x)
    >>> repair = repair_formula(gap, inputs=Reals(0, 1e15))
    >>> repair.passed, repair.source.splitlines()[-1].strip()
    (True, 'return 1 / (np.sqrt(x + 1) + np.sqrt(x))')
    """
    options = CheckOptions(
        inputs, dtype, rtol, atol, alpha_range, classes, assume, samples, seed, timeout, gradient
    )
    deadline = time.monotonic() + timeout
    before, check = run_check(fn, options, deadline)

    def keep_original(status: RepairStatus, *notes: str) -> FormulaRepair:
        return FormulaRepair(status, get_original_source(fn), fn, before, before, notes=notes)

    if before.passed:
        return keep_original("stable")
    if before.diagnosis == "undecided" or not check.comparison:
        problem = before.counterexample.problem if before.counterexample else None
        return keep_original("undecided", *filter(None, [problem, *before.notes]))
    function, space = check.comparison.function, check.comparison.space
    loop = RepairLoop(function, space, options, before, deadline, list_counterexamples(check))
    try:
        loop.run_attempts()
    except UnsupportedError as error:
        return keep_original("failed", f"{error}.")
    except DeadlineExceeded:
        pass
    if loop.best is not None:
        return loop.best
    if time.monotonic() > deadline:
        return keep_original("undecided", describe_expiry(timeout))
    return keep_original("failed", "No rewrite was verified to fail on fewer inputs.")


@dataclass
class RepairLoop:
    """Search and verify. Inputs that fail join the search, and the next check draws new ones."""

    function: FunctionUnderTest
    space: Space | ExampleSpace
    options: CheckOptions
    before: FormulaCheck
    deadline: float
    counterexamples: list[Sample]
    best: FormulaRepair | None = field(default=None, init=False)

    def run_attempts(self) -> None:
        """Search for a repair, and verify each candidate."""
        function, options, rtol = self.function, self.options, self.before.rtol
        generator = np.random.default_rng([options.seed, 0])
        with enforce_timeout(get_remaining_time(self.deadline)):
            formula = self._lift_function()
            builder = BatchBuilder(formula, self.space, function.gradient, rtol, options.atol)
            samples = draw_samples(self.space, generator, formula.is_rowwise)
            batches = builder.build_batches(samples + self.counterexamples)
        objective = Objective(function.container, rtol, batches)
        float_names = [name for name, x in formula.probe.items() if x.dtype.kind == "f"]
        search, sources = RepairSearch(formula.body, objective, formula.ranges, float_names), set()
        for attempt in range(ATTEMPT_COUNT):
            remaining = get_remaining_time(self.deadline)
            with enforce_timeout(remaining):
                candidate = search.find_best(
                    time.monotonic() + SEARCH_TIME_FRACTION * remaining, attempt < 2
                )
            if candidate is None:
                return
            source = formula.format_source(
                candidate.term, candidate.rewrite.notes, objective.precision
            )
            if source in sources:
                continue
            sources.add(source)
            # No check shares a seed with the search or with an earlier check.
            fresh = replace(options, seed=options.seed + 1 + 2 * attempt)
            failing_samples = self.counterexamples + _list_failing_cases(candidate, objective)
            repaired = compile_source(source, formula.interface.name)
            verification = verify_repair(function, repaired, fresh, failing_samples, self.deadline)
            self._record_result(source, repaired, verification)
            if verification.passed or not verification.counterexamples:
                return
            self.counterexamples += verification.counterexamples
            with enforce_timeout(get_remaining_time(self.deadline)):
                samples = draw_samples(self.space, generator, formula.is_rowwise)
                batches += builder.build_batches(samples + verification.counterexamples)

    def _lift_function(self) -> LiftedFormula:
        function, space = self.function, self.space
        name = get_function_name(function.function)
        domain = ", ".join(map(repr, space.arguments)) if isinstance(space, Space) else "examples"
        domain = re.sub(r"\d+\.\d+(e-?\d+)?", lambda match: f"{float(match[0]):g}", domain)
        scope = (
            f"Written for {function.container.dtype} at rtol={self.before.rtol:g}"
            f"{', with its gradient' * function.gradient}, on these inputs: {domain}"
            f"{', where the assumption holds' * bool(space.assume)}."
        )
        subject = f"`{name}`" if name.isidentifier() else "the formula"
        docstring = f"A numerically stable form of {subject}.\n\n{textwrap.fill(scope, 80)}"
        return lift_function(
            function.function,
            name,
            function.container,
            space.make_probe(),
            list_domains(space),
            docstring,
            has_true_gradient=function.gradient and self.before.diagnosis == "unstable",
        )

    def _record_result(
        self, source: str, repaired: Callable[..., object], verification: Verification
    ) -> None:
        after = verification.equivalence
        if verification.passed:
            self.best = FormulaRepair("repaired", source, repaired, self.before, after)
        else:
            if after.passed:
                after = verification.rounding
            baseline = self.before if self.best is None else self.best.after
            is_equal = "wrong" not in (verification.rounding.diagnosis, after.diagnosis)
            if not (is_equal and after.diagnosis == "unstable"):
                return
            failure_fraction, baseline_fraction = (
                _measure_failure_fraction(x, self.before) for x in (after, baseline)
            )
            if failure_fraction >= MAX_FAILURE_RATIO * baseline_fraction:
                return
            notes = _describe_failures(after, self.before)
            self.best = FormulaRepair("partial", source, repaired, self.before, after, notes=notes)
        self.best = replace(self.best, time_ratio=self._measure_time_ratio(repaired))

    def _measure_time_ratio(self, repaired: Callable[..., object]) -> float:
        sample = self.space.make_probe()
        if isinstance(space := self.space, Space):
            sample = concatenate_samples(space.draw_each_regime(100, space.find_class_count(10)))
            row_count = max(TIMED_ELEMENT_COUNT // max(x[0].size for x in sample), 2)
            rows = np.random.default_rng(0).integers(len(sample[0]), size=row_count)
            sample = [x[rows] for x in sample]
        functions = self.function, replace(self.function, function=repaired)
        calls = [partial(timed, *timed.convert(sample)) for timed in functions]
        if self.function.container.library == "jax":
            # JAX computes asynchronously, so the time must include fetching the results.
            calls = [partial(timed.evaluate, sample) for timed in functions]
        measure = partial(timeit.timeit, timer=time.process_time, number=1)
        with np.errstate(all="ignore"):
            seconds = np.min([list(map(measure, calls)) for _ in range(5)], 0)
        return float(seconds[1] / seconds[0])


def _list_failing_cases(candidate: Candidate, objective: Objective) -> list[Sample]:
    """The worst of the search's own cases, so that the check has seen what the search has."""
    cases = [(batch, row) for batch in objective.batches for row in range(len(batch.expected))]
    worst = np.argsort(-candidate.errors)[
        : min((candidate.errors > 1).sum(), MAX_COUNTEREXAMPLE_COUNT)
    ]
    return [
        [x if len(batch.expected) == 1 else x[row : row + 1] for x in batch.inputs.values()]
        for batch, row in (cases[index] for index in worst)
    ]


def _measure_failure_fraction(check: FormulaCheck, before: FormulaCheck) -> float:
    """Among the randomly drawn inputs, and not those that were chosen to be hard."""
    errors = [x.error for x in check.trials if x.regime in before.worst_errors]
    return float(np.mean(np.greater(errors, check.rtol))) if errors else math.inf


def _describe_failures(after: FormulaCheck, before: FormulaCheck) -> tuple[str, ...]:
    failing = [name for name, error in after.worst_errors.items() if error > after.rtol]
    passing = [name for name in before.worst_errors if name not in failing]
    sizes = [x.size for x in after.trials if x.error > after.rtol] or [math.nan]
    notes = [
        f"It passes in these regimes: {', '.join(passing) or 'none'}.",
        f"It still fails in these: {', '.join(failing)}. The largest magnitude in a failing input "
        f"is from {min(sizes):.3g} to {max(sizes):.3g}.",
    ]
    if case := after.counterexample:
        inputs = textwrap.shorten(str(case.inputs), 200)
        notes.append(f"At {inputs} it gives {case.actual:.9g}, and not {case.expected:.9g}.")
    return tuple(notes)
