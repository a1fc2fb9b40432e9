"""Splitting boxes until each is decided. The boxes cover the domain at every moment."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from approx.backends.validation import Floats
from approx.interpreters.deadline import check_deadline
from approx.interpreters.demand import Mask
from approx.proofs.domains import Domain, Halves

MIN_BATCH_SIZE, MAX_BATCH_SIZE = 48, 512
MAX_STORED_COORDINATES = 3_000_000


class State(IntEnum):
    """The bound is true on all of a `PROVED` box, and false on all of a `REFUTED` one."""

    OPEN = 0
    STALLED = 1
    """Open, and splitting it would not help."""
    PROVED = 2
    REFUTED = 3


class Boxes(NamedTuple):
    """`max_errors` bound the error on each box. `groups` index boxes that are proved together."""

    low: Floats
    high: Floats
    states: NDArray[np.int64]
    max_errors: Floats
    groups: NDArray[np.int64]

    @staticmethod
    def from_corners(low: Floats, high: Floats) -> Boxes:
        count = len(low)
        return Boxes(
            low, high, np.full(count, State.OPEN), np.full(count, np.inf), np.arange(count)
        )

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def is_proved(self) -> bool:
        return bool((self.states == State.PROVED).all())

    def take(self, key: Mask | NDArray[np.intp]) -> Boxes:
        return Boxes._make(column[key] for column in self)


class Problem(Protocol):
    @property
    def domain(self) -> Domain: ...

    def bisect(self, low: Floats, high: Floats) -> Halves:
        """It may leave out points that need no proof."""

    def assess_boxes(self, boxes: Boxes) -> tuple[NDArray[np.int64], Floats]:
        """A state for each box, and a bound on its error."""


@dataclass
class Refinement:
    """`boxes` changes in one assignment, so it is valid whenever the timeout expires."""

    problem: Problem
    boxes: Boxes
    assessed_count: int = 0
    report_progress: Callable[[], None] = field(default=lambda: None)

    def refine_while(self, select: Callable[[Boxes], Mask], is_depth_first: bool = True) -> None:
        """Split the selected boxes until there are none, or memory for no more.

        The largest go first. If `is_depth_first`, so do the smallest, to find narrow features.
        """
        while self.boxes.low.size < MAX_STORED_COORDINATES:
            check_deadline()
            pending = np.flatnonzero(select(self.boxes) & (self.boxes.states != State.STALLED))
            if not len(pending):
                return
            if len(pending) > MAX_BATCH_SIZE // 2:
                widths = self.problem.domain.measure_widths(
                    self.boxes.low[pending], self.boxes.high[pending]
                )
                ranking, count = (
                    np.argsort(np.log(widths).sum(1)),
                    MAX_BATCH_SIZE // 16 * is_depth_first,
                )
                pending = pending[np.r_[ranking[:count], ranking[count - MAX_BATCH_SIZE // 2 :]]]
            self._refine_boxes(pending)
            self.report_progress()

    def _refine_boxes(self, indices: NDArray[np.int64]) -> None:
        children = self.boxes.take(indices)
        # Assessing a few dozen boxes costs little more than assessing one.
        for _ in range(MIN_BATCH_SIZE.bit_length()):
            low, high, sources = self.problem.bisect(children.low, children.high)
            is_unsplit = ((low == children.low[sources]) & (high == children.high[sources])).all(1)
            children = children.take(sources)._replace(low=low, high=high)
            if not 0 < children.size < MIN_BATCH_SIZE:
                break
        if children.size:
            states, max_errors = self.problem.assess_boxes(children)
            states = np.where(is_unsplit & (states == State.OPEN), State.STALLED, states)
            children = children._replace(
                states=np.where(children.states == State.OPEN, states, children.states),
                max_errors=np.fmin(max_errors, children.max_errors),
            )
        others = (np.delete(column, indices, 0) for column in self.boxes)
        self.assessed_count += max(children.size, len(indices))
        self.boxes = Boxes._make(map(np.concatenate, zip(others, children, strict=True)))
