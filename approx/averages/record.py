"""The record that defines a distribution for `expectation` and `expand`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from approx.averages.integrand import Integrals, Integrand
from approx.averages.parameters import CONSTRAINTS
from approx.backends.validation import Floats


class Options(NamedTuple):
    """The options of `expectation`."""

    per_class: bool
    draws: int | None
    seed: int


type Quadrature = Callable[[Integrand, Distribution, Sequence[Floats], Options], Integrals]
type Directions = Iterator[tuple[Floats, Floats]]
"""Pairs of weights (order + 1, n, D) and directions (n, K, D); see `directions`."""


@dataclass(frozen=True)
class Distribution:
    """A family of distributions, for `expectation` and `expand`.

    Each function receives one array per parameter, in order, and must be vectorised.

    Parameters
    ----------
    parameters
        The constraint of each parameter, by name: `"real"`, `"positive"` or `"non-negative"`.
        The built-in vector distributions also use `"vector"`, `"alpha"` and `"covariance"`.
    mean
        `mean(*parameters)`.
    central_moment
        `central_moment(n, *parameters)` is E[((x − mean)/scale)ⁿ], for n ≥ 2.
    quadrature
        The integration method. For a scalar distribution, pass a `Density`.
    scale
        `scale(*parameters)`, by default 1. It keeps high moments from underflowing.
    mixed_moments
        For a vector distribution, the directions that reproduce its mixed central moments.

    Examples
    --------
    >>> import math
    >>> from approx import Density, expectation
    >>> laplace = Distribution(
    ...     parameters={"location": "real", "width": "positive"},
    ...     mean=lambda location, width: location,
    ...     central_moment=lambda n, location, width: (n % 2 == 0) * math.factorial(n) * width**n,
    ...     quadrature=Density(lambda x, location, width: -abs(x - location) / width),
    ... )
    >>> print(f"{expectation(lambda x: x**2, distribution=laplace)(1, width=2):.9f}")
    9.000000000
    """

    parameters: Mapping[str, str]
    mean: Callable[..., Floats]
    central_moment: Callable[..., Floats]
    quadrature: Quadrature
    scale: Callable[..., Floats | float] = lambda *parameters: 1.0
    mixed_moments: Callable[..., Directions] | None = None

    def __post_init__(self) -> None:
        is_mapping = isinstance(self.parameters, Mapping)
        if not (is_mapping and self.parameters and {*self.parameters.values()} <= {*CONSTRAINTS}):
            raise ValueError(
                f"parameters must map each name to one of {', '.join(CONSTRAINTS)}; "
                f"got {self.parameters!r}"
            )

    @property
    def is_scalar(self) -> bool:
        return not any(CONSTRAINTS[kind].ndim for kind in self.parameters.values())

    def compute_deviation(self, parameters: Sequence[Floats]) -> Floats:
        return self.scale(*parameters) * np.sqrt(self.central_moment(2, *parameters))

    def compute_mean(self, parameters: Sequence[Floats]) -> Floats:
        """The mean, with one row for each row of the parameters even if it is a constant."""
        mean = np.asarray(self.mean(*parameters), np.float64)
        return np.broadcast_to(mean, (len(parameters[0]), *mean.shape[1:]))
