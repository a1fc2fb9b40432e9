"""Weighted directions from the mean whose moments equal a distribution's central moments.

The weighted sum of f's Taylor coefficients along them is the expansion of E[f].
docs/mathematics.md derives both constructions.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from approx.averages.record import Directions, Distribution
from approx.backends.validation import Floats

MAX_OPERATIONS = 10**9


def generate_marginal_directions(
    distribution: Distribution, parameters: Sequence[Floats], shape: tuple[int, ...], order: int
) -> Directions:
    """Without mixed derivatives, the n-th roots of the n-th moments give the term of order n."""
    scale = distribution.scale(*parameters)
    for n in range(2, order + 1):
        moment = np.broadcast_to(distribution.central_moment(n, *parameters), shape)
        if not np.isfinite(moment).all():
            raise ValueError(
                f"order must be below {n}, as that central moment is not finite; got {order}"
            )
        if moment.any():
            weights = (np.arange(n + 1) == n)[:, None, None] * 1.0
            yield weights, (scale * np.sign(moment) * abs(moment) ** (1 / n))[..., None]


def generate_mixed_directions(
    nodes: Floats,
    masses: Floats,
    build_directions: Callable[[NDArray[np.intp], Floats], Floats],
    order: int,
    batch_size: int,
) -> Directions:
    """For Σ Zₖvₖ with independent, centred Zₖ, whose Gauss rules (n, K, nodes) are given.

    A monomial of order n has a non-zero mean only if it has at most n/2 of the Zₖ, so the product
    rules on all subsets of that size are exact. `build_directions` maps the subsets' members
    (D, size) and their values of Z (n, D, size) to the sum.
    """
    _, dimension, node_count = nodes.shape
    max_size = min(order // 2, dimension)
    sizes = range(1 if dimension > max_size else max_size, max_size + 1)
    step_count = dimension * sum(math.comb(dimension, n) * node_count**n for n in sizes)
    if step_count > MAX_OPERATIONS:
        raise ValueError(
            f"order={order} in {dimension} dimensions needs {step_count:,} steps for the mixed "
            f"derivatives; expected at most {MAX_OPERATIONS:,}. Lower either, or write f as a sum "
            "with one term for each dimension"
        )
    for size in sizes:
        missing = max_size - size
        multiplicity = (-1) ** missing * math.comb(dimension - size - 1, missing) if missing else 1
        choices = np.array(list(itertools.product(range(node_count), repeat=size)))
        subsets = itertools.combinations(range(dimension), size)
        for batch in itertools.batched(subsets, batch_size // len(choices) + 1, strict=False):
            members, indices = np.repeat(batch, len(choices), 0), np.tile(choices, (len(batch), 1))
            weights = multiplicity * masses[:, members, indices].prod(2)
            yield (
                np.broadcast_to(weights, (order + 1, *weights.shape)),
                build_directions(members, nodes[:, members, indices]),
            )
