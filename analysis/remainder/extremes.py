"""The inputs at which an approximation has its lowest and its highest error."""

import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from analysis.remainder.pairs import (
    Comparison,
    Formula,
    Pair,
    compute_ratio,
    concatenate_comparisons,
)
from analysis.remainder.search_spaces import SearchSpace, build_spaces
from approx.backends.validation import Floats
from approx.testing.inputs.arguments import CLASSES, Argument
from approx.tracing.trace import get_parameter_names

MAX_UNDEFINED_EXAMPLES = 10

type Measure = Literal["relative", "absolute"]
type Domain = Argument | str


@dataclass(frozen=True)
class Extreme:
    """One point of a search.

    Attributes
    ----------
    parameters
        The arguments, by name.
    approximation, exact, ratio
        The two values, and approximation/exact.
    error
        `ratio − 1` if the measure is relative, and `approximation − exact` if it is absolute.
    """

    parameters: dict[str, Any]
    approximation: float
    exact: float
    ratio: float
    error: float

    @property
    def alpha(self) -> Floats:
        """The first argument, for functions of α."""
        return next(iter(self.parameters.values()))

    def __str__(self) -> str:
        location = ", ".join(
            f"{name} = {reprlib.repr(value.tolist()) if np.ndim(value) else format(value, '.6g')}"
            for name, value in self.parameters.items()
        )
        return f"{self.approximation:.6g} for {self.exact:.6g} at {location}"


@dataclass(frozen=True)
class WorstCase:
    """The result of `worst_case`. It unpacks as `lowest, highest`.

    Attributes
    ----------
    lowest, highest
        The points with the least and the largest signed error. If any point is undefined, both
        are such a point, with a NaN ratio and error.
    measure
        `"relative"` or `"absolute"`.
    defined
        The lowest and the highest among the points where both functions have a value.
    undefined, undefined_count
        Up to ten points where a function is NaN or the exact value infinite, and their number.
    unreliable_count
        The number of points that were skipped because their numerical error is too large.
    """

    lowest: Extreme
    highest: Extreme
    measure: Measure
    defined: tuple[Extreme, ...]
    undefined: tuple[Extreme, ...]
    undefined_count: int
    unreliable_count: int

    def __iter__(self) -> Iterator[Extreme]:
        return iter((self.lowest, self.highest))

    def __getitem__(self, index: int) -> Extreme:
        return (self.lowest, self.highest)[index]

    def __str__(self) -> str:
        lines = [
            f"{label} {self.measure} error {extreme.error:+.4g}: {extreme}"
            for label, extreme in zip(("Lowest", "Highest"), self.defined, strict=False)
        ]
        if self.undefined:
            lines.append(f"Undefined at {self.undefined_count:,} points: {self.undefined[0]}")
        if self.unreliable_count:
            lines.append(f"Skipped {self.unreliable_count:,} numerically unreliable points")
        return "\n".join(lines)


def worst_case(
    approximation: Formula = "taylor_bald",
    exact: Formula = "bald",
    *,
    inputs: Domain | Sequence[Domain] | Mapping[str, Domain] = "alpha",
    measure: Measure | None = None,
    order: int = 2,
    alpha_range: tuple[float, float] = (1.0, 1e9),
    classes: int | Sequence[int] = CLASSES,
    samples: int = 1000,
    seed: int = 0,
) -> WorstCase:
    """Search a domain for the extremes of an approximation's error. This is not a proof.

    Parameters
    ----------
    approximation, exact, order
        As in `map_error` and `grid`.
    inputs
        The domain of each argument, such as `approx.testing.Reals(0, 1)`. A list is passed by
        position, and a dict by keyword.
    measure
        `"relative"` or `"absolute"`. By default it is relative, unless the exact value changes
        sign, or is 0 where the approximation is not.
    alpha_range, classes
        The range of the input `"alpha"`, and the values of K.
    samples, seed
        The number of random points for each K, from which a local search starts, and their seed.

    Returns
    -------
    WorstCase
        The two extremes, with their parameters by name, and any undefined points.

    Examples
    --------
    >>> lowest, highest = worst_case(alpha_range=(1, 1e9))
    >>> print(f"{lowest.ratio:.4f} at {lowest.alpha}, {highest.ratio:.4f}")
    0.8629 at [1. 1.], 1.1826
    >>> from approx.testing import Reals
    >>> print(worst_case(lambda x: x, np.sin, inputs=[Reals(-1, 1)]))
    Lowest absolute error -0.1585: -1 for -0.841471 at x = -1
    Highest absolute error +0.1585: 1 for 0.841471 at x = 1
    """
    if not (0 < alpha_range[0] <= alpha_range[1] < math.inf and samples >= 1):
        raise ValueError(
            "`alpha_range` must be positive, finite and ordered, and `samples` at least 1; "
            f"got {alpha_range} and {samples}"
        )
    if measure not in (None, "relative", "absolute"):
        raise ValueError(f"`measure` must be 'relative' or 'absolute'; got {measure!r}")
    pair, keywords = Pair.from_formulas(approximation, exact, order), []
    if isinstance(inputs, Mapping):
        keywords, inputs = list(inputs), list(inputs.values())
    domains = [inputs] if isinstance(inputs, Argument | str) else list(inputs)
    spaces = build_spaces(domains, alpha_range, classes, samples, np.random.default_rng(seed))
    defaults = get_parameter_names(pair.exact, [f"x{index + 1}" for index in range(len(domains))])
    names = keywords or get_parameter_names(pair.approximation, defaults)
    searches = [_Search(pair, space, names, keywords) for space in spaces]

    # The local search can reveal a zero of the exact value, and so change the measure.
    used_measure = None
    while used_measure != (next_measure := measure or _choose_measure(searches)):
        used_measure = next_measure
        for search in searches:
            search.refine_extremes(used_measure)
    return _build_result(searches, next_measure)


class _Search:
    """All the points that have been evaluated in one space."""

    def __init__(
        self, pair: Pair, space: SearchSpace, names: Sequence[str], keywords: Sequence[str]
    ) -> None:
        self.pair, self.space, self.names, self.keywords = pair, space, names, keywords
        self.states = list(space.initial_states)
        self.comparison = self._compare_states(space.initial_states)

    def refine_extremes(self, measure: Measure) -> None:
        for step_size in self.space.step_sizes:
            if not (parents := [self.states[index] for index in self.find_extremes(measure)]):
                return
            states = self.space.perturb(
                np.repeat(parents, self.space.offspring_count, 0), step_size
            )
            self.states.extend(states)
            self.comparison = concatenate_comparisons(
                [self.comparison, self._compare_states(states)]
            )

    def find_extremes(self, measure: Measure) -> list[int]:
        errors = _compute_errors(self.comparison, measure)
        if np.isnan(errors).all():
            return []
        return [int(np.nanargmin(errors)), int(np.nanargmax(errors))]

    def find_undefined(self) -> list[int]:
        exact, approximation, _ = self.comparison
        return np.flatnonzero(~np.isfinite(exact) | np.isnan(approximation)).tolist()

    def build_extreme(self, index: int, measure: Measure) -> Extreme:
        arguments = self.space.build_arguments(self.states[index][None])
        values = [array[0] if array.ndim > 1 else array.item() for array in arguments]
        return Extreme(
            dict(zip(self.names, values, strict=True)),
            float(self.comparison.approximation[index]),
            float(self.comparison.exact[index]),
            float(compute_ratio(self.comparison)[index]),
            float(_compute_errors(self.comparison, measure)[index]),
        )

    def _compare_states(self, states: Floats) -> Comparison:
        return self.pair.compare_arguments(self.space.build_arguments(states), self.keywords)


@np.errstate(all="ignore")
def _compute_errors(comparison: Comparison, measure: Measure) -> Floats:
    if measure == "relative":
        return compute_ratio(comparison) - 1
    return np.where(comparison.reliable, comparison.approximation - comparison.exact, np.nan)


def _choose_measure(searches: Sequence[_Search]) -> Measure:
    exact, approximation, is_reliable = concatenate_comparisons([x.comparison for x in searches])
    signs = np.unique(np.sign(exact[is_reliable & ((exact != 0) | (approximation != 0))]))
    return "absolute" if len(signs) > 1 or 0 in signs else "relative"


def _build_result(searches: Sequence[_Search], measure: Measure) -> WorstCase:
    extremes = sorted(
        (x.build_extreme(index, measure) for x in searches for index in x.find_extremes(measure)),
        key=lambda extreme: extreme.error,
    )
    indices = [(search, index) for search in searches for index in search.find_undefined()]
    undefined = [x.build_extreme(index, measure) for x, index in indices[:MAX_UNDEFINED_EXAMPLES]]
    if not extremes and not undefined:
        raise ValueError("no point of the domain is reliable: a formula loses precision at each")
    defined = (*extremes[:1], *extremes[-1:])
    lowest, highest = (undefined[0], undefined[0]) if undefined else defined
    skipped_count = sum(int((~search.comparison.reliable).sum()) for search in searches)
    unreliable_count = skipped_count - len(indices)
    return WorstCase(
        lowest, highest, measure, defined, tuple(undefined), len(indices), unreliable_count
    )
