"""The expectation of any function under a distribution, by numerical integration."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from approx.averages.cubature import SAMPLING_RTOL
from approx.averages.dirichlet import DIRICHLET
from approx.averages.distributions import get_distribution
from approx.averages.integrand import UNDERFLOW, Integrals, Integrand
from approx.averages.parameters import ParameterBatch, bind_parameters, build_signature
from approx.averages.record import Distribution, Options
from approx.backends.validation import Floats

SCALAR_RTOL = 1e-6
"""For a scalar distribution, a call raises if the error exceeds this fraction of E|f|."""


class IntegrationError(ValueError):
    """An expectation does not exist, or could not be computed accurately."""


class Estimate(NamedTuple):
    """`error` is a conservative estimate of the absolute error of `value`."""

    value: Any
    error: Any


class Expectation:
    """The function from a distribution's parameters to E[f(x)], which `expectation` returns."""

    def __init__(
        self, f: Callable[..., object], distribution: Distribution, options: Options
    ) -> None:
        self.f, self.distribution, self.options = f, distribution, options
        self.__name__ = f"E[{getattr(f, '__name__', 'f').replace('<lambda>', 'f')}]"
        self.__signature__ = build_signature(list(distribution.parameters))
        self._scans: dict[Hashable, Any] = {}

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Return the expectation, for the distribution's parameters."""
        batch = bind_parameters(self.distribution.parameters, args, kwargs)
        (value, error, magnitude), epsilon = self._integrate_batch(batch)
        rtol = max(SCALAR_RTOL if self.distribution.is_scalar else SAMPLING_RTOL, 1e4 * epsilon)
        if len(failures := np.argwhere(~(error <= rtol * magnitude + 2 * UNDERFLOW))):
            index = tuple(failures[0])
            problem = (
                f"does not converge: the estimate is {value[index]:.6g} ± {error[index]:.2g}"
                if np.isfinite(error[index])
                else "does not exist or does not converge: f is undefined, overflows, has a pole, "
                "or is large only where the probability is small"
            )
            raise IntegrationError(
                f"{self.__name__} at {batch.format_row(index[0])} {problem}. The method "
                "`with_error` returns every estimate with its error"
            )
        return batch.convert_result(value, "expectation")

    def with_error(self, /, *args: object, **kwargs: object) -> Estimate:
        """Return the values and their errors. A failed integral is NaN, with an infinite error."""
        batch = bind_parameters(self.distribution.parameters, args, kwargs)
        (value, error, _), _ = self._integrate_batch(batch)
        return Estimate(*(batch.convert_result(array, "expectation") for array in (value, error)))

    def compute_integrals(self, /, *args: object, **kwargs: object) -> Integrals:
        """As `with_error`, with E|f| too, as NumPy arrays with one batch axis."""
        return self._integrate_batch(bind_parameters(self.distribution.parameters, args, kwargs))[0]

    def _integrate_batch(self, batch: ParameterBatch) -> tuple[Integrals, float]:
        """Also return the machine epsilon of f's dtype."""
        if not (count := len(batch.arrays[0])):
            return Integrals(*np.empty((3, 0))), 0.0
        sample = self.distribution.compute_mean([array[:1] for array in batch.arrays])[0]
        f = replace(Integrand.from_function(self.f, sample), scans=self._scans)
        components = [
            self.distribution.quadrature(component, self.distribution, batch.arrays, self.options)
            for component in f.split_components()
        ]
        results: Floats = np.stack(components, -1).reshape(3, count, *f.output_shape)
        return Integrals(*results), f.epsilon


def expectation(
    f: Callable[..., object],
    distribution: str | Distribution = "dirichlet",
    *,
    per_class: bool = False,
    draws: int | None = None,
    seed: int = 0,
) -> Expectation:
    """Turn f(x) into a function of a distribution's parameters that returns E[f(x)].

    One-dimensional integrals use adaptive quadrature, and are within 1e-10 of E|f|. A Dirichlet
    with 3 or 4 classes and a normal vector of rank up to 4 use product rules if f is smooth.
    All other cases use randomised quasi-Monte Carlo.

    Parameters
    ----------
    f
        A vectorised NumPy or torch function. The samples lie on the first axis, and the components
        of a vector on the last. It returns a number or an array for each sample.
    distribution
        `"dirichlet"` (alpha), `"normal"` (mean, variance), `"gamma"` (shape, rate), `"beta"`
        (a, b), `"multivariate_normal"` (mean, covariance), or a `Distribution`.
    per_class
        For the Dirichlet: whether f is a sum with one term for each class. Then any K needs only
        one-dimensional integrals.
    draws, seed
        For quasi-Monte Carlo. By default, 16,384 draws, or up to 262,144 if f is not smooth or
        the error exceeds 1%.

    Returns
    -------
    callable
        It takes the parameters by position or by name, and broadcasts them. It raises
        `IntegrationError` where the integral does not exist or does not converge. Its method
        `with_error` returns the values and their errors, and does not raise.

    Examples
    --------
    >>> mean_entropy = expectation(lambda mu: -(mu * np.log(mu)).sum(-1))
    >>> print(f"{mean_entropy([1, 1]):.9f}")
    0.500000000
    >>> expectation(np.exp, distribution="normal")(mean=[-1, 0], variance=2).round(9)
    array([1.        , 2.71828183])
    """
    record = get_distribution(distribution)
    if draws is not None and draws < 1:
        raise ValueError(f"draws must be at least 1; got {draws}")
    if per_class and record is not DIRICHLET:
        raise ValueError(
            f"distribution must be 'dirichlet' if per_class=True; got {distribution!r}"
        )
    return Expectation(f, record, Options(per_class, draws, seed))
