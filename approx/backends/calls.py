"""Formulas as the backends take them: in families, with their gradients and their errors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from numpy.typing import NDArray

from approx.backends.rows import Condition, Real, Rows

type Formula = Callable[..., tuple[Condition, Sequence[Real]]]
"""Maps `Rows` and options to whether each row is valid, and to its results."""

type Gradient = Callable[[Rows, Mapping[str, Real]], tuple[Condition, Callable[[Real], Real]]]
"""Maps `Rows` and weights by option to validity, and to scale·αₖ ↦ the weighted sum's gradient."""

type Link = Callable[[Rows, str, Real], HeadOutput]
"""Applies the named head to a logit."""

type Index = int | tuple[int, ...]
FAMILIES: dict[str, Family] = {}


class HeadOutput(NamedTuple):
    """α of one class. A kernel computes only the fields that its formula uses."""

    alpha: Real
    derivative: Real
    """The derivative of α with respect to the input."""
    evidence: Real
    """α − 1, with the digits that rounding α loses."""


@dataclass(frozen=True)
class Family:
    """The results of one formula. A saved torch program refers to it by `name`.

    Attributes
    ----------
    raise_row_error
        Raises for an invalid row, given its index, the head and its part of each input.
    link
        Applies a head to a logit.
    gradients
        One for each input. If there are none, autograd differentiates the formula.
    supports_float32
        Whether float32 input may be computed in float32.
    """

    name: str
    formula: Formula
    raise_row_error: Callable[[Index, str, Sequence[NDArray[Any]]], NoReturn]
    link: Link
    gradients: tuple[Gradient, ...] = ()
    supports_float32: bool = True

    def __post_init__(self) -> None:
        FAMILIES[self.name] = self


class Call(NamedTuple):
    """What to compute: one result for each option. With a `head`, the first input is logits."""

    family_name: str
    options: tuple[str, ...]
    head: str = ""

    @property
    def family(self) -> Family:
        return FAMILIES[self.family_name]

    def apply_head(self, rows: Rows, value: Real) -> HeadOutput:
        if self.head:
            return self.family.link(rows, self.head, value)
        return HeadOutput(value, rows.make_constant(1.0), value - 1)


def clamp_gradient_at_zero(gradient: Real, alpha: Real, gradient_limit: float) -> Real:
    """A gradient may be infinite at α = 0. There it is clamped to ±`gradient_limit`.

    Elsewhere an overflow stays infinite, since loss scaling depends on seeing it.
    """
    return gradient.where(alpha > 0, gradient.clamp_min(-gradient_limit).clamp_max(gradient_limit))
