"""The operations on a batch of α that a formula may use, in SIMD lanes or in a tensor.

Formulas use only arithmetic and these operations, so each is written once: `simd` compiles it
for the processor, and `torch` runs it on a GPU.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

type Real = Any
"""One number per row, or one per class of each row, with the methods of a tensor."""

type Condition = Any
"""The result of comparing two `Real`s."""


class Precision(NamedTuple):
    """A floating-point format in which to compute."""

    bits: int
    fraction_bits: int
    tiny: float
    """The smallest normal number."""


SINGLE, DOUBLE = Precision(32, 23, 2.0**-126), Precision(64, 52, 2.0**-1022)


class Rows(Protocol):
    """A batch of parameter vectors."""

    @property
    def classes(self) -> Real:
        """K."""

    @property
    def precision(self) -> Precision:
        """A row that a formula marks invalid in `SINGLE` is recomputed in `DOUBLE`."""

    @property
    def is_single(self) -> bool:
        """Whether results will be rounded to float32, whatever the precision."""

    def make_constant(self, number: float) -> Real:
        """The same number for every row."""

    def split_maximum(self, scale: Real) -> tuple[Real, Real, Real]:
        """The minimum and the maximum of scale·α, and the sum of all but one largest."""

    def sum(self, compute_terms: Callable[[Real], Sequence[Real]]) -> Sequence[Real]:
        """Sum each of `compute_terms(scale·αₖ)` over the classes, at the last split's scale."""

    def get_second_input(self) -> Real:
        """Within a term: this class's number in the second input."""

    def is_label(self) -> Condition:
        """Within a term: whether this class is the one that the second input names."""

    def get_evidence(self) -> Real:
        """Within a term: α − 1, with the digits that rounding α loses. The scale must be 1."""

    def choose_branch(
        self,
        condition: Condition,
        fast_path: Callable[[], Sequence[Real]],
        general_path: Callable[[], Sequence[Real]],
    ) -> Sequence[Real]:
        """Return `general_path()`, or the cheaper `fast_path()` for rows that meet `condition`."""

    def align_exponent(self, x: Real, target: Real) -> tuple[Real, Real]:
        """An integer e and x·2ᵉ, within a factor 1.503 of target, for positive normal numbers."""
