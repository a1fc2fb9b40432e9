"""The Dirichlet distribution. Each class has a Beta distribution, and so has each stick fraction.

Two classes, or a sum over classes, need only one-dimensional integrals.
"""

import functools
import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, gammaincinv, gammaln, softmax

from approx.averages import cubature
from approx.averages.adaptive import integrate_line
from approx.averages.coordinates import UNIT, LineIntegrand, compute_sigmoid
from approx.averages.cubature import Cubature, CubatureRule, Integral
from approx.averages.directions import generate_mixed_directions
from approx.averages.integrand import Integrals, Integrand
from approx.averages.record import Directions, Distribution, Options
from approx.averages.univariate import build_beta_weight, compute_beta_moment, compute_beta_scale
from approx.backends.validation import Floats

QUADRATURE_CLASSES, ALPHA_RANGE = (2, 3, 4), (0.05, 1e6)
FIRST_DEPTH, DEPTH_RATIO = 26.0, 1.15
"""A rule omits the nodes whose log weight is more than its depth below the largest."""
SINH_SCALE, SCAN_SUBDIVISION, CLASS_SUM_RTOL = 3.0, 128, 1e-9


def _sum_other_classes(alpha: Floats) -> Floats:
    """α₀ − α, without cancellation at the largest class."""
    is_largest = np.arange(alpha.shape[-1]) == alpha.argmax(-1)[..., None]
    others = (alpha * ~is_largest).sum(-1, keepdims=True)
    return np.where(is_largest, others, alpha.sum(-1, keepdims=True) - alpha)


def _integrate_dirichlet(
    f: Integrand, distribution: Distribution, parameters: Sequence[Floats], options: Options
) -> Integrals:
    (alpha,) = parameters
    if options.per_class:
        _require_class_sum(f, alpha.shape[1])
    if alpha.shape[1] == 2:
        line = LineIntegrand(f, UNIT._replace(transform=_compute_two_classes))
        return integrate_line(line, build_beta_weight(*alpha.T))
    if options.per_class:
        return _integrate_class_sum(f, alpha)
    integrate_row = functools.cache(lambda row: _integrate_row(f, np.array(row), options))
    return Integrals(*np.array([integrate_row(tuple(row)) for row in alpha.tolist()]).T)


def _compute_two_classes(t: Floats, library: ModuleType) -> Floats:
    return library.stack([compute_sigmoid(t, library), compute_sigmoid(-t, library)]).T


def _integrate_class_sum(f: Integrand, alpha: Floats) -> Integrals:
    """For f = Σ gₖ(μₖ)."""
    others, class_count = _sum_other_classes(alpha), alpha.shape[1]
    if _has_equal_terms(f, class_count):
        support = UNIT._replace(transform=lambda t, library: compute_sigmoid(t, library)[:, None])
        pairs, inverse = np.unique(alpha + 1j * others, return_inverse=True)
        terms = integrate_line(
            LineIntegrand(f, support, "term"), build_beta_weight(pairs.real, pairs.imag)
        )
        return Integrals(*(array[inverse].sum(1) for array in terms))
    results = np.array(_integrate_terms(f, alpha, others, np.full(class_count, 1 / class_count)))
    # The terms cancel if f is much larger at the base point than at the row's own mean.
    for row in np.flatnonzero(results[1] > CLASS_SUM_RTOL * abs(results[0])):
        mean = alpha[row] / alpha[row].sum()
        results[:, [row]] = _integrate_terms(f, alpha[[row]], others[[row]], mean)
    return Integrals(*results)


def _integrate_terms(f: Integrand, alpha: Floats, others: Floats, base: Floats) -> Integrals:
    """Vary one class at a time, with the other classes fixed at `base`."""

    def integrate_class(index: int) -> Integrals:
        is_varied = np.arange(len(base)) == index

        def vary_class(t: Floats, library: ModuleType) -> Floats:
            mask, fixed = library.asarray(is_varied * 1.0), library.asarray(base * ~is_varied)
            return compute_sigmoid(t, library)[:, None] * mask + fixed

        point_count = min(max((1 << 18) // len(base) ** 2, 8), 4096)
        line = LineIntegrand(
            f, UNIT._replace(transform=vary_class), (len(base), index), point_count
        )
        return integrate_line(line, build_beta_weight(alpha[:, index], others[:, index]))

    values, errors, magnitudes = np.array([*map(integrate_class, range(len(base)))]).swapaxes(0, 1)
    base_value = f(base[None])[0]
    return Integrals(base_value + (values - base_value).sum(0), errors.sum(0), magnitudes.max(0))


def _require_class_sum(f: Integrand, class_count: int) -> None:
    """Exchanging some classes between two points must leave f(x) + f(y) unchanged."""
    generator = np.random.default_rng(0)
    x, y = generator.dirichlet(np.full(class_count, 4.0), (2, 8))
    is_swapped = generator.random(x.shape) < 0.5
    terms = np.array([f(x), f(y), -f(np.where(is_swapped, x, y)), -f(np.where(is_swapped, y, x))])
    if not (abs(terms.sum(0)) <= 1e3 * f.epsilon * abs(terms).sum(0)).all():
        raise ValueError(
            "f must be a sum with one term for each class if per_class=True; got one in which "
            f"classes interact, by up to {abs(terms.sum(0)).max():.2g}"
        )


def _has_equal_terms(f: Integrand, class_count: int) -> bool:
    """If so, f of a vector of length 1 is one term, and the cost is K instead of K²."""
    points = np.random.default_rng(0).dirichlet(np.full(class_count, 4.0), 2)
    try:
        return all(math.isclose(f(x[:, None]).sum(), f(x[None])[0], rel_tol=1e-12) for x in points)
    except ValueError, IndexError, RuntimeError:
        return False


def _integrate_row(f: Integrand, alpha: Floats, options: Options) -> Integral:
    def build_rule(level: int) -> CubatureRule:
        points, weights = _build_product_rule(alpha, level)
        return CubatureRule(points.clip(f.floor), weights)

    def transform_uniform(uniform: Floats) -> Floats:
        # Where the Gamma quantile would underflow, the first term of its series is exact.
        logs = (np.log(uniform) + gammaln(alpha + 1)) / alpha
        logs = np.where(logs < -40, logs, np.log(gammaincinv(alpha, uniform).clip(1e-300)))
        return softmax(logs, 1).clip(f.floor)

    def estimate_rounding(points: Floats, values: Floats) -> Floats:
        """Floats hide how close to 1 a probability is, and how far below the floor."""
        is_clipped = points == f.floor
        perturbed = np.where(points > 0.5, points * (1 - 2 * f.epsilon), points)
        changes = abs(f(np.where(is_clipped, f.floor * math.e**10, perturbed)) - values)
        # Below the floor, ln μ is lower by 1/α on average.
        return changes * np.where(is_clipped.any(1), 2 + 2 / (10 * alpha.min()), 1)

    method = Cubature(
        len(alpha),
        build_rule if len(alpha) in QUADRATURE_CLASSES else None,
        transform_uniform,
        estimate_rounding,
        _measure_features(f, len(alpha)),
        # A class with a small α is rarely large.
        f((alpha + 1)[None] / (alpha + 1).sum())[0] if alpha.min() < 1 else None,
    )
    return cubature.integrate_cubature(f, method, options)


def _measure_features(f: Integrand, class_count: int) -> float:
    """Scan the logit of each class, with the other classes in fixed, unequal proportions."""

    def compute_points(index: int, logits: Floats) -> Floats:
        is_varied = np.arange(class_count) == index
        others = ~is_varied * np.linspace(1, 2, class_count)
        return (
            np.outer(is_varied, expit(logits)) + np.outer(others / others.sum(), expit(-logits))
        ).T

    if (key := ("features", class_count)) not in f.scans:
        indices = range(min(class_count, cubature.MAX_SCAN_DIMENSIONS))
        lines = [functools.partial(compute_points, index) for index in indices]
        subdivision = max(SCAN_SUBDIVISION * len(indices) // class_count, 1)
        f.scans[key] = cubature.measure_features(f, lines, subdivision)
    return f.scans[key]


def _build_product_rule(alpha: Floats, level: int) -> CubatureRule:
    """A Dirichlet vector is a stick that is broken at independent Beta fractions."""
    step, depth = cubature.FIRST_STEP / cubature.STEP_RATIO**level, FIRST_DEPTH * DEPTH_RATIO**level
    points, weights = np.ones((1, 1)), np.ones(1)
    for index in range(len(alpha) - 1):
        fractions, masses = _build_beta_rule(alpha[index], alpha[index + 1 :].sum(), step, depth)
        threshold = math.exp(-depth) * masses.max() * weights.max()
        old, new = np.nonzero(masses > (threshold / weights)[:, None])
        points = np.vstack([points[:-1].take(old, 1), points[-1][old] * fractions.T.take(new, 1)])
        weights = weights[old] * masses[new]
    return CubatureRule(points.T, weights / weights.sum())


def _build_beta_rule(a: float, b: float, step: float, depth: float) -> CubatureRule:
    """Nodes (v, 1 − v) of the trapezoid rule in the logit, which a sinh spreads over the tails."""
    weight = build_beta_weight(np.float64(a), np.float64(b))  # type: ignore[arg-type]
    center = math.log((a + 1) / (b + 1))
    limit = math.asinh((depth / min(a, b) / weight.scale + 2 * depth**0.5) / SINH_SCALE)
    count = math.ceil(SINH_SCALE * limit / step)
    u = np.arange(-count, count + 1) * (step / SINH_SCALE)
    offsets = (center - weight.center) + weight.scale * SINH_SCALE * np.sinh(u)
    logs = weight.log_weight(offsets, *weight.coefficients) + np.log(np.cosh(u))
    is_kept = logs > logs.max() - depth
    weights, logits = np.exp(logs[is_kept] - logs.max()), weight.center + offsets[is_kept]
    return CubatureRule(expit(np.stack([logits, -logits])).T, weights / weights.sum())


def _generate_directions(order: int, batch_size: int, alpha: Floats) -> Directions:
    """The n-th moments of μ − p are those of Σ Zₖ(eₖ − p), over α₀(α₀ + 1)…(α₀ + n − 1).

    The Zₖ are independent, centred Gamma variables.
    """
    total = alpha.sum(1, keepdims=True)
    p, q = alpha / total, _sum_other_classes(alpha) / total

    def build_directions(members: NDArray[np.intp], values: Floats) -> Floats:
        directions = -p[:, :, None] * values.sum(2)[:, None]
        others, columns = values @ (1 - np.eye(members.shape[1])), np.arange(len(members))[:, None]
        directions[:, members, columns] = values * q[:, members] - others * p[:, members]
        return directions

    nodes, masses = _build_gamma_rule(alpha, order // 2 + 1)
    factors = np.cumprod(
        [np.ones_like(total), *((total + 1) / (total + n) for n in range(order))], 0
    )
    for weights, directions in generate_mixed_directions(
        nodes / (total + 1)[..., None], masses, build_directions, order, batch_size
    ):
        yield weights * factors, directions


def _build_gamma_rule(alpha: Floats, count: int) -> tuple[Floats, Floats]:
    """Gauss–Laguerre nodes minus their mean, and weights that are accurate even where small."""
    j = np.arange(count)
    subdiagonal = np.sqrt(j * ((j - 1) + alpha[..., None]).clip(0))
    jacobi = np.zeros((*alpha.shape, count, count))
    jacobi[..., j, j], jacobi[..., j[1:], j[:-1]] = 2 * j, subdiagonal[..., 1:]
    nodes = np.linalg.eigvalsh(jacobi)
    previous, current, squares = np.zeros_like(nodes), np.ones_like(nodes), np.ones_like(nodes)
    for n in range(count - 1):
        following = (nodes - 2 * n) * current - subdiagonal[..., n, None] * previous
        previous, current = current, following / subdiagonal[..., n + 1, None]
        squares += current**2
    return nodes.astype(np.float64), 1 / squares


DIRICHLET = Distribution(
    parameters={"alpha": "alpha"},
    mean=lambda alpha: alpha / alpha.sum(-1, keepdims=True),
    central_moment=lambda n, alpha: compute_beta_moment(n, alpha, _sum_other_classes(alpha)),
    quadrature=_integrate_dirichlet,
    scale=lambda alpha: compute_beta_scale(alpha, _sum_other_classes(alpha)),
    mixed_moments=_generate_directions,
)
