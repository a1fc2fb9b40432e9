"""Deciding a bound for one number of classes, by whichever method suits its formulas."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from approx.backends.validation import Floats
from approx.graph.nodes import Graph
from approx.interpreters.demand import Mask
from approx.proofs.bounds import Bound, Tolerance
from approx.proofs.branch_and_bound import Boxes, Refinement, State
from approx.proofs.direct import DirectProblem
from approx.proofs.domains import Domain
from approx.proofs.relaxation import RelaxedProblem, find_class_terms

MAX_DIRECT_CLASS_COUNT = 5
"""Up to this K, what the relaxation leaves open is tried again with a dimension for each class."""
EXTRA_BOX_COUNTS = (500, 4000)
"""After the verdict, so many more boxes narrow the error's bounds: in one dimension, and more."""
EXTRA_RELAXED_BOX_COUNT = 20_000
ERROR_BOUND_RATIO = 1.02
"""The error's bounds are narrow enough when the upper is at most this many times the lower."""


class Partition(NamedTuple):
    """The boxes of one proof.

    Attributes
    ----------
    domain
        Names the boxes' columns. If `is_reduced`, they are one class and the sum over the classes.
    proved_share
        Of the domain's volume, or if `is_reduced` of the range of the sum.
    max_error
        No point has a larger error.
    sorted_columns
        The boxes cover only the points at which these columns ascend; symmetry gives the others.
    """

    domain: Domain
    boxes: Boxes
    class_count: int
    proved_share: float = 0.0
    max_error: float = math.inf
    sorted_columns: tuple[int, ...] = ()
    is_reduced: bool = False

    @staticmethod
    def from_domain(domain: Domain) -> Partition:
        """One open box."""
        boxes = Boxes.from_corners(domain.low[None], domain.high[None])
        return Partition(domain, boxes, domain.class_count)

    @property
    def is_proved(self) -> bool:
        return self.boxes.is_proved


@dataclass
class Prover:
    """`get_partition` is valid at any moment, so `run` may be interrupted."""

    bound: Bound
    report_progress: Callable[[float], None] | None = None
    refinement: Refinement | None = None
    relaxed_max_error: float = math.inf

    @np.errstate(all="ignore")
    def run(self) -> None:
        class_count = self.bound.domain.class_count
        terms = find_class_terms(self.bound) if class_count > 2 else None
        is_decided = terms is not None and self._prove_by_relaxation(terms)
        if terms is None or (not is_decided and class_count <= MAX_DIRECT_CLASS_COUNT):
            self._prove_directly()
        self.bound.shrink_violation()

    @np.errstate(all="ignore")
    def get_partition(self) -> Partition:
        if self.refinement is None:
            return Partition.from_domain(self.bound.domain)
        problem, boxes = self.refinement.problem, self.refinement.boxes
        partition = Partition(problem.domain, boxes, self.bound.domain.class_count)
        if isinstance(problem, DirectProblem):
            volumes = problem.measure_volumes(boxes)
            return partition._replace(
                proved_share=_measure_fraction(volumes, boxes.states == State.PROVED),
                max_error=float(boxes.max_errors.max()),
                sorted_columns=tuple(problem.sorted_columns.tolist()),
            )
        assert isinstance(problem, RelaxedProblem)
        # A box says nothing about any row until its whole slab is proved.
        open_slabs = boxes.groups[boxes.states != State.PROVED]
        is_proved = ~np.isin(np.arange(len(problem.slabs)), open_slabs)
        states = np.where(is_proved[boxes.groups], State.PROVED, State.OPEN)
        widths = problem.domain.measure_widths(*np.hsplit(problem.slabs, 2))[:, 1]
        return partition._replace(
            boxes=boxes._replace(states=states),
            proved_share=_measure_fraction(widths, is_proved),
            max_error=self.relaxed_max_error,
            is_reduced=True,
        )

    def _start_refinement(
        self, problem: DirectProblem | RelaxedProblem, boxes: Boxes
    ) -> Refinement:
        self.refinement = Refinement(problem, boxes)
        if report := self.report_progress:
            self.refinement.report_progress = lambda: report(self.get_partition().proved_share)
        return self.refinement

    def _prove_by_relaxation(self, terms: Graph) -> bool:
        """Return whether the bound is decided."""
        bound, tolerance = self.bound, self.bound.tolerance
        problem = RelaxedProblem(bound, terms, tolerance)
        problem.search_two_levels()
        refinement = self._start_refinement(problem, problem.make_boxes())
        _refine_slabs(refinement, lambda: bound.violation is not None)
        if refinement.boxes.is_proved:
            self.relaxed_max_error = tolerance.max_error
        elif not bound.violation:
            return False
        # The relaxation bounds the error only by proving a tolerance, so it tries a narrower one.
        if (error := ERROR_BOUND_RATIO * bound.attained_error) < self.relaxed_max_error:
            narrow = Tolerance(error, 0) if tolerance.rtol else Tolerance(0, error)
            problem = RelaxedProblem(bound, terms, narrow)
            _refine_slabs(second := Refinement(problem, problem.make_boxes()), lambda: True)
            if second.boxes.is_proved:
                self.relaxed_max_error = error
        return True

    def _prove_directly(self) -> None:
        bound, domain = self.bound, self.bound.domain
        refinement = self._start_refinement(
            DirectProblem(bound), Partition.from_domain(domain).boxes
        )
        refinement.refine_while(lambda boxes: (boxes.states == State.OPEN) & (not bound.violation))
        last_count = refinement.assessed_count + EXTRA_BOX_COUNTS[domain.dimension > 1]

        def select(boxes: Boxes) -> Mask:
            is_loose = boxes.max_errors > ERROR_BOUND_RATIO * bound.attained_error
            is_pending = (boxes.states == State.OPEN) | is_loose
            return is_pending & (refinement.assessed_count < last_count)

        refinement.refine_while(select, is_depth_first=False)


def _refine_slabs(refinement: Refinement, is_decided: Callable[[], bool]) -> None:
    def select(boxes: Boxes) -> Mask:
        is_stalled = np.isin(boxes.groups, boxes.groups[boxes.states == State.STALLED])
        has_budget = not is_decided() or refinement.assessed_count < EXTRA_RELAXED_BOX_COUNT
        return (boxes.states == State.OPEN) & ~is_stalled & has_budget

    refinement.refine_while(select)


def _measure_fraction(volumes: Floats, is_proved: Mask) -> float:
    """It is 1 only if all are proved, however small the rest is."""
    fraction = float(np.nan_to_num(volumes[is_proved].sum() / volumes.sum()))
    return 1.0 if is_proved.all() else min(fraction, math.nextafter(1, 0))
