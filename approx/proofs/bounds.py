"""The bound to be proved, and what Arb has certified about it at single points."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from approx.backends.validation import Floats
from approx.graph.nodes import Graph, make_parameter
from approx.interpreters.balls import evaluate_balls, to_floats
from approx.interpreters.intervals import enclose_balls
from approx.interpreters.scalars import ScalarBuilder
from approx.proofs.domains import Domain
from approx.proofs.formulas import ScalarFormula

PRECISIONS = (128, 512, 2304)
MIN_ACCURACY_BITS = 55
MIN_SHRUNK_FRACTION = 0.999
"""A counterexample with fewer digits must keep this fraction of the error."""


class Tolerance(NamedTuple):
    rtol: float
    atol: float

    @property
    def max_error(self) -> float:
        """What the bound itself says of the error, which is relative unless `rtol` is 0."""
        return math.inf if self.rtol and self.atol else self.rtol or self.atol


class Violation(NamedTuple):
    """A point at which the bound is false. `error` is NaN if a function has no value there."""

    point: Floats
    approximation: float
    exact: float
    error: float

    @property
    def rank(self) -> float:
        is_finite = math.isfinite(self.approximation) and math.isfinite(self.exact)
        return self.error if is_finite else -1.0


@dataclass
class Bound:
    """|approximation − exact| ≤ atol + rtol·|exact| on `domain`.

    Attributes
    ----------
    attained_error
        Some point of the domain has at least this error.
    violation
        The worst so far. One with finite values is preferred.
    """

    domain: Domain
    tolerance: Tolerance
    approximation: ScalarFormula
    exact: ScalarFormula
    builder: ScalarBuilder
    attained_error: float = 0.0
    violation: Violation | None = None

    @staticmethod
    def trace(
        approximation: Callable[..., object],
        exact: Callable[..., object],
        domain: Domain,
        tolerance: Tolerance,
    ) -> Bound:
        builder = ScalarBuilder()
        formulas = (
            ScalarFormula(approximation, domain, builder),
            ScalarFormula(exact, domain, builder),
        )
        return Bound(domain, tolerance, *formulas, builder)

    @property
    def path_count(self) -> int:
        return len(self.approximation.paths) + len(self.exact.paths)

    def try_point(self, point: Floats) -> None:
        """Evaluate both functions in Arb, and keep the point if it is the worst violation."""
        violation = self._certify_violation(point)
        if violation and (self.violation is None or violation.rank > self.violation.rank):
            self.violation = violation

    def shrink_violation(self) -> None:
        """Round the violation's coordinates to as few digits as leave it nearly as bad."""
        if (worst := self.violation) is None:
            return
        for digit_count in (1, 2, 3, 4, 6, 9, 12):
            rounded = np.array([float(f"{x:.{digit_count - 1}e}") for x in worst.point])
            other = self._certify_violation(rounded.clip(self.domain.low, self.domain.high))
            if other and other.rank >= min(worst.rank, MIN_SHRUNK_FRACTION * worst.rank):
                self.violation = other
                return

    def _certify_violation(self, point: Floats) -> Violation | None:
        evaluators = [x.certify_value(point) for x in (self.approximation, self.exact)]
        approximation, exact = (make_parameter(name, (), "float64") for name in "ae")
        gap, (rtol, atol) = abs(approximation - exact), self.tolerance
        outputs = (gap - rtol * abs(exact) - atol, gap / abs(exact) if rtol else gap)
        graph = Graph((approximation, exact), outputs)
        for precision in PRECISIONS:
            values = [np.array(evaluate(precision), object) for evaluate in evaluators]
            excess, error = (x.item() for x in evaluate_balls(graph, values, precision))
            if excess.is_nan() or all(
                x.rel_accuracy_bits() > MIN_ACCURACY_BITS for x in (excess, error)
            ):
                break
        attained = (
            math.inf if error == math.inf else enclose_balls(np.array([error], object)).low[0]
        )
        self.attained_error = float(np.fmax(self.attained_error, attained))
        if not (excess.is_nan() or excess > 0):
            return None
        return Violation(
            point, *to_floats(np.array([*(x.item() for x in values), error], object)).tolist()
        )
