"""The Taylor approximation of E[f(x)] about the mean, for any f: the delta method."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from approx.averages.directions import generate_marginal_directions
from approx.averages.distributions import get_distribution
from approx.averages.integrand import Integrand
from approx.averages.parameters import ParameterBatch, bind_parameters, build_signature
from approx.averages.record import Directions, Distribution
from approx.backends.threads import split_range
from approx.backends.validation import Floats
from approx.graph.nodes import Graph
from approx.interpreters.jets import evaluate_jets, is_separable
from approx.tracing.trace import trace_function

MAX_ORDER, BLOCK_ELEMENTS, JET_ELEMENTS = 12, 1 << 13, 1 << 19
PERTURBATION_ULPS, CONTINUITY_RTOL = 256, 1e-6
"""The terms on either side of the mean, at about this distance, must agree to this tolerance."""


class Expansion:
    """The function from parameters to the Taylor approximation, which `expand` returns."""

    def __init__(self, f: Callable[..., object], order: int, distribution: Distribution) -> None:
        self.f, self.order, self.distribution = f, order, distribution
        self.__name__ = (
            f"order {order} of E[{getattr(f, '__name__', 'f').replace('<lambda>', 'f')}]"
        )
        self.__signature__ = build_signature(list(distribution.parameters))

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Return the sum of the series, for the distribution's parameters."""
        batch = bind_parameters(self.distribution.parameters, args, kwargs)
        return batch.convert_result(self._compute_finite_terms(batch).sum(0), "expansion")

    def correction(self, /, *args: object, **kwargs: object) -> Any:
        """All terms but the first, f(mean), which would absorb them if the variance is small."""
        batch = bind_parameters(self.distribution.parameters, args, kwargs)
        return batch.convert_result(self._compute_finite_terms(batch)[1], "correction")

    def compute_terms(self, /, *args: object, **kwargs: object) -> Floats:
        """Return f(mean) and the correction, stacked, with NaN where f is not smooth."""
        return self._compute_terms(bind_parameters(self.distribution.parameters, args, kwargs))

    def _compute_finite_terms(self, batch: ParameterBatch) -> Floats:
        terms = self._compute_terms(batch)
        if len(failures := np.argwhere(~np.isfinite(terms))):
            raise ValueError(
                f"f has no Taylor expansion of order {self.order} at "
                f"{batch.format_row(failures[0][1])}: at the mean it has a kink, a jump or a "
                "singularity, or its derivatives overflow or are lost to rounding"
            )
        return terms

    @np.errstate(all="ignore")
    def _compute_terms(self, batch: ParameterBatch) -> Floats:
        if not len(means := self.distribution.compute_mean(batch.arrays)):
            return np.empty((2, 0))
        f = Integrand.from_function(self.f, means[0])
        terms = np.empty((2, len(means), *f.output_shape))
        for block in split_range(len(means), BLOCK_ELEMENTS // means[0].size + 1):
            parameters = [array[block] for array in batch.arrays]
            for index, component in zip(
                np.ndindex(f.output_shape), f.split_components(), strict=True
            ):
                terms[:, block, *index] = self._expand_block(component, means[block], parameters)
        return terms

    def _expand_block(self, f: Integrand, means: Floats, parameters: Sequence[Floats]) -> Floats:
        """Expand on either side of the mean. The correction is NaN where the sides disagree."""
        deviations = np.broadcast_to(self.distribution.compute_deviation(parameters), means.shape)
        # Distinct factors break ties between components, as in a maximum.
        factors = np.random.default_rng(0).uniform(1, 2, means.shape[1:])
        sizes = np.where(means == 0, deviations, abs(means)) * (deviations > 0)
        steps = (means + PERTURBATION_ULPS * f.epsilon * factors * sizes) - means
        probes = np.stack([steps, factors * deviations], -1)
        # The distances differ, so that the sides also disagree at a symmetric singularity.
        above, below = (
            self._expand_at(f, means + multiple * steps, parameters, probes) for multiple in (1, -2)
        )
        value, correction = f(means), (2 * above[3:] + below[3:]).sum(0) / 3

        rtol = max(CONTINUITY_RTOL, 16 * PERTURBATION_ULPS * f.epsilon)
        variation = np.nan_to_num(abs(f(means + probes[..., 1]) - value), posinf=0)
        tolerance = rtol * (abs(above[2:]).sum(0) + variation)
        rounding = 4 * abs(above[1]) + PERTURBATION_ULPS * f.epsilon * abs(value)
        is_continuous = abs(np.array([above[0], below[0]]) - value).max(0) <= tolerance + rounding
        is_smooth = is_continuous & (abs(above[2:] - below[2:]).sum(0) <= tolerance)
        is_constant = ~deviations.reshape(len(means), -1).any(1)
        return np.stack([value, np.where(is_constant, 0, np.where(is_smooth, correction, np.nan))])

    def _expand_at(
        self, f: Integrand, points: Floats, parameters: Sequence[Floats], probes: Floats
    ) -> Floats:
        """Return f, its derivatives along the two `probes`, and the terms from order 2."""
        results = np.zeros((self.order + 2, len(points)))
        results[0] = f(points)
        trace = trace_function(f.function, [f.container.convert(points)])
        if not (graph := trace.graph).outputs[0].is_varying:
            return results
        results[1:3] = evaluate_jets(graph, trace.inputs, [probes], 1)[0][1].T
        for weights, directions in self._generate_directions(graph, points, parameters):
            order = len(weights) - 1
            (coefficients,) = evaluate_jets(graph, trace.inputs, [directions], order)
            terms = np.where(weights == 0, 0, weights * coefficients)
            results[3 : order + 2] += terms[2:].sum(-1)
        return results

    def _generate_directions(
        self, graph: Graph, points: Floats, parameters: Sequence[Floats]
    ) -> Directions:
        if is_separable(graph):
            return generate_marginal_directions(
                self.distribution, parameters, points.shape, self.order
            )
        if self.distribution.mixed_moments is None:
            raise ValueError(
                "f has mixed derivatives, but distribution has mixed_moments=None; expected an f "
                "that treats each sample and component separately"
            )
        element_count = sum(node.size for node, _, _ in graph.schedule if node.definition is None)
        batch_size = JET_ELEMENTS // element_count // (self.order + 1)
        return self.distribution.mixed_moments(self.order, batch_size, *parameters)


def expand(
    f: Callable[..., object], order: int = 2, distribution: str | Distribution = "dirichlet"
) -> Expansion:
    """Turn f(x) into the Taylor approximation of E[f(x)] about the mean: the delta method.

    The moments are exact, and the derivatives automatic.

    Parameters
    ----------
    f, distribution
        As in `expectation`. f must be traceable.
    order
        The last order kept, from 2 to 12. For vectors of length K, the cost grows as K to the
        power 1 + order // 2, unless f is a sum with one term for each component.

    Returns
    -------
    callable
        A function of the distribution's parameters, which it broadcasts. It raises `ValueError`
        where f is not smooth at the mean. Its method `correction` omits the first term, f(mean).

    Examples
    --------
    >>> series = expand(lambda mu: -(mu * np.log(mu)).sum(-1))
    >>> print(f"{series([2, 3, 5]):.6f} {series.correction([2, 3, 5]):.6f}")
    0.938744 -0.090909
    >>> print(f"{expand(np.log, 2, distribution='gamma')(shape=4, rate=4):.6f}")
    -0.125000
    """
    if not 2 <= operator.index(order) <= MAX_ORDER:
        raise ValueError(f"order must be from 2 to {MAX_ORDER}; got {order}")
    return Expansion(f, int(order), get_distribution(distribution))
