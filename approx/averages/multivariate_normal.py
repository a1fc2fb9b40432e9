"""The multivariate normal distribution, as x = mean + L·u with a standard normal vector u."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri, roots_hermitenorm

from approx.averages import cubature
from approx.averages.cubature import Cubature, CubatureRule, Integral
from approx.averages.directions import generate_mixed_directions
from approx.averages.integrand import Integrals, Integrand
from approx.averages.record import Directions, Distribution, Options
from approx.averages.univariate import compute_normal_moment
from approx.backends.validation import Floats

MAX_RULE_RANK, SCAN_SUBDIVISION = 4, 32
FIRST_DEPTH, DEPTH_STEP = 28, 3
"""A rule omits the nodes whose log weight is more than its depth below the largest."""


def _compute_deviations(covariance: Floats) -> Floats:
    return np.sqrt(np.diagonal(covariance, 0, -2, -1))


def _factorise_covariance(covariance: Floats) -> Floats:
    """L with L·Lᵀ = covariance. The correlation is factorised, since the scales may differ."""
    deviations = _compute_deviations(covariance)
    divisors = np.where(deviations > 0, deviations, 1)
    correlation = covariance / divisors[..., None] / divisors[..., None, :]
    eigenvalues, eigenvectors = np.linalg.eigh((correlation + correlation.mT) / 2)
    eigenvalues *= eigenvalues > 4 * np.finfo(float).eps * eigenvalues[..., -1:]
    return (deviations[..., None] * eigenvectors * np.sqrt(eigenvalues)[..., None, :])[..., ::-1]


@functools.lru_cache(8)
def _build_standard_rule(rank: int, level: int) -> CubatureRule:
    """The trapezoid rule on a ball, which converges geometrically for analytic f."""
    step = cubature.FIRST_STEP / cubature.STEP_RATIO**level
    depth = FIRST_DEPTH + DEPTH_STEP * level
    count = math.floor(math.sqrt(2 * depth) / step)
    nodes = np.arange(-count, count + 1) * step
    points, energies = np.empty((0, 1)), np.zeros(1)
    for _ in range(rank):
        old, new = np.nonzero(np.add.outer(energies, nodes**2 / 2) < depth)
        points = np.vstack([points[:, old], nodes[new]])
        energies = energies[old] + nodes[new] ** 2 / 2
    weights = np.exp(-energies)
    return CubatureRule(points.T, weights / weights.sum())


def _integrate_row(f: Integrand, mean: Floats, factor: Floats, options: Options) -> Integral:
    factor = factor[:, factor.any(0)]
    if not (rank := factor.shape[1]):
        value = f(mean[None])[0]
        return (value, 0.0, abs(value)) if math.isfinite(value) else cubature.FAILED

    def transform_standard(standard: Floats) -> Floats:
        # Column-major, so that f's reductions over the short last axis are fast.
        return (factor @ standard.T + mean[:, None]).T

    def build_rule(level: int) -> CubatureRule:
        points, weights = _build_standard_rule(rank, level)
        return CubatureRule(transform_standard(points), weights)

    def estimate_rounding(points: Floats, values: Floats) -> Floats:
        signs = np.resize([1, -1], len(mean))
        return abs(f(points * (1 + 2 * f.epsilon * signs)) - values)

    def compute_points(axis: Floats, coordinates: Floats) -> Floats:
        # The offset keeps the line off the planes of symmetry, on which f may be constant.
        return transform_standard(np.outer(coordinates, axis) + offset)

    offset = np.linspace(0.1, 0.4, rank)
    axes = np.eye(min(rank, cubature.MAX_SCAN_DIMENSIONS), rank)
    lines = [functools.partial(compute_points, axis) for axis in axes]
    height = cubature.measure_features(f, lines, SCAN_SUBDIVISION)
    rule = build_rule if rank <= MAX_RULE_RANK else None
    method = Cubature(rank, rule, lambda x: transform_standard(ndtri(x)), estimate_rounding, height)
    return cubature.integrate_cubature(f, method, options)


def _integrate_normal(
    f: Integrand, distribution: Distribution, parameters: Sequence[Floats], options: Options
) -> Integrals:
    rows = [
        _integrate_row(f, mean, _factorise_covariance(covariance), options)
        for mean, covariance in zip(*parameters, strict=True)
    ]
    return Integrals(*np.array(rows).T)


def _generate_directions(
    order: int, batch_size: int, mean: Floats, covariance: Floats
) -> Directions:
    factor, (nodes, masses) = _factorise_covariance(covariance), roots_hermitenorm(order // 2 + 1)
    shape = (*mean.shape, len(nodes))
    return generate_mixed_directions(
        np.broadcast_to(nodes, shape),
        np.broadcast_to(masses / masses.sum(), shape),
        lambda members, values: (factor[:, :, members] * values[:, None]).sum(3),
        order,
        batch_size,
    )


MULTIVARIATE_NORMAL = Distribution(
    parameters={"mean": "vector", "covariance": "covariance"},
    mean=lambda mean, covariance: mean,
    central_moment=compute_normal_moment,
    quadrature=_integrate_normal,
    scale=lambda mean, covariance: _compute_deviations(covariance),
    mixed_moments=_generate_directions,
)
