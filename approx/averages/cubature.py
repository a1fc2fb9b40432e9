"""Integration in several dimensions: product rules, or randomised quasi-Monte Carlo."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import BarycentricInterpolator
from scipy.stats import qmc

from approx.averages.integrand import MAX_RELATIVE_ERROR, Integrand
from approx.averages.record import Options
from approx.averages.switches import GRID_SIZE, find_switch_points
from approx.backends.validation import Floats

TARGET_RTOL, MAX_NODES, MAX_LEVELS = 2e-10, 2_000_000, 16
FIRST_STEP, STEP_RATIO = 0.8, 1.3
REPLICATES, STANDARD_ERRORS, SOBOL_BITS = 16, 4.5, 30
MAX_DRAWN_ELEMENTS, MAX_RETRY_ELEMENTS = 1 << 30, 1 << 22
DEFAULT_DRAWS, EXTENDED_DRAWS, SAMPLING_RTOL = 1 << 14, 1 << 18, 1e-2
"""The draws are extended if f is not smooth, or if the error exceeds this fraction of E|f|."""
MAX_TAIL_INDEX = 0.7
MISSED_DRAWS = 10
"""All N draws miss a region of probability MISSED_DRAWS/N with a probability of only e⁻¹⁰."""
SCAN_LIMIT, SCAN_STEP, SCAN_STENCIL, SMOOTH_RTOL = 8, 1 / 16, 12, 1e-7
MAX_SCAN_DIMENSIONS, SWITCH_STEP = 16, 1e-3

type Integral = tuple[float, float, float]
"""The value, its error, and E|f|."""
FAILED: Integral = (math.nan, math.inf, math.nan)


class CubatureRule(NamedTuple):
    points: Floats
    """One row for each node."""
    weights: Floats


class Cubature(NamedTuple):
    """How to integrate under a vector distribution with one set of parameters."""

    dimension: int
    build_rule: Callable[[int], CubatureRule] | None
    """The product rule of each level, or None if the dimension is too high."""
    transform_uniform: Callable[[Floats], Floats]
    estimate_rounding: Callable[[Floats, Floats], Floats]
    """Maps points and the values of f to the error in f from rounding the points."""
    feature_height: float
    """The result of `measure_features`."""
    unsampled_value: float | None = None
    """The value of f in a region that the draws may all miss."""


@np.errstate(all="ignore")
def integrate_cubature(f: Integrand, cubature: Cubature, options: Options) -> Integral:
    # Two product rules can agree because both miss a feature, so that case is sampled.
    if cubature.build_rule and not cubature.feature_height:
        integral = _refine_rule(f, cubature.build_rule, cubature.estimate_rounding)
    else:
        draws = options.draws or (EXTENDED_DRAWS if cubature.build_rule else DEFAULT_DRAWS)
        integral = _integrate_by_sampling(f, cubature, draws, options.seed)
        retry_draws = min(EXTENDED_DRAWS, MAX_RETRY_ELEMENTS // cubature.dimension)
        can_retry = options.draws is None and retry_draws >= 4 * draws
        if can_retry and not integral[1] <= SAMPLING_RTOL * integral[2]:
            integral = _integrate_by_sampling(f, cubature, retry_draws, options.seed)
    _, error, magnitude = integral
    return integral if error < MAX_RELATIVE_ERROR * magnitude else FAILED


@np.errstate(all="ignore")
def measure_features(
    f: Integrand, lines: Iterable[Callable[[Floats], Floats]], subdivision: int
) -> float:
    """The height of f's largest kink, jump or spike along `lines`, or 0 if f is smooth there.

    Each line maps coordinates within ±`SCAN_LIMIT` to points. f is smooth if its values at
    intervals of `SCAN_STEP` predict those between them, and those at its switch points.
    """
    height, interval_count = 0.0, round(2 * SCAN_LIMIT / SCAN_STEP)
    spacing = SCAN_STEP / subdivision
    coordinates = (np.arange(interval_count * subdivision) + 0.5) * spacing - SCAN_LIMIT
    switch_grid = np.linspace(-SCAN_LIMIT, SCAN_LIMIT, GRID_SIZE)
    for compute_points in lines:
        values = f(compute_points(coordinates)).reshape(interval_count, -1)
        noise = 1e3 * f.epsilon * abs(values).max(initial=0, where=np.isfinite(values))
        stencils = np.lib.stride_tricks.sliding_window_view(values[:, 0], SCAN_STENCIL)
        actual = values[SCAN_STENCIL // 2 - 1 : -SCAN_STENCIL // 2]
        residuals = abs(actual - stencils @ _build_interpolation(subdivision)).max(1)
        sizes = abs(stencils).max(1)
        if len(switch_points := find_switch_points(f, compute_points, switch_grid, 0)):
            neighbours = np.add.outer(switch_points, np.arange(-2, 3) * SWITCH_STEP)
            stencils = f(compute_points(neighbours.ravel())).reshape(neighbours.shape)
            residuals = np.r_[residuals, abs(np.diff(stencils, 4)[:, 0]) / 6]
            sizes = np.r_[sizes, abs(stencils).max(1)]
        is_feature = residuals > SMOOTH_RTOL * sizes + noise
        height = max(height, 2 * residuals.max(initial=0, where=is_feature))
    return height


@functools.cache
def _build_interpolation(subdivision: int) -> Floats:
    basis = BarycentricInterpolator(np.arange(SCAN_STENCIL), np.eye(SCAN_STENCIL), rng=0)
    return basis(SCAN_STENCIL // 2 - 1 + np.arange(subdivision) / subdivision).T


def _refine_rule(
    f: Integrand,
    build_rule: Callable[[int], CubatureRule],
    estimate_rounding: Callable[[Floats, Floats], Floats],
) -> Integral:
    """Raise the level until two consecutive rules agree."""
    estimates: list[float] = []
    for level in range(MAX_LEVELS):
        points, weights = build_rule(level)
        values = f(points)
        value, magnitude = float(weights @ values), float(weights @ abs(values))
        if not math.isfinite(magnitude):
            return FAILED
        if level == 0:
            rounding = float(weights @ estimate_rounding(points, values))
            rounding += 20 * f.epsilon * magnitude
        estimates.append(value)
        changes = abs(np.diff(estimates))
        if level and changes[-1] <= max(TARGET_RTOL * magnitude, rounding):
            # Two rules can agree more closely by chance than either is accurate.
            return value, 2 * changes[-1] + TARGET_RTOL * magnitude + rounding, magnitude
        if level > 1 and len(weights) > MAX_NODES:
            break
    return value, 4 * changes[-4:].max() + rounding, magnitude


def _integrate_by_sampling(f: Integrand, cubature: Cubature, draws: int, seed: int) -> Integral:
    if draws * cubature.dimension > MAX_DRAWN_ELEMENTS:
        raise ValueError(
            f"draws times the dimension must be at most {MAX_DRAWN_ELEMENTS:,}; "
            f"got {draws:,} times {cubature.dimension:,}"
        )
    power = max(math.ceil(math.log2(draws / REPLICATES)), 0)
    sobol = _generate_sobol(cubature.dimension, power, seed)
    shifts = np.random.default_rng(seed).integers(
        1 << SOBOL_BITS, size=(REPLICATES, cubature.dimension)
    )
    values, rounding = np.empty((REPLICATES, len(sobol))), 0.0
    for replicate, shift in zip(values, shifts, strict=True):
        points = cubature.transform_uniform(((sobol ^ shift) + 0.5) / (1 << SOBOL_BITS))
        replicate[:] = f(points)
        rounding += cubature.estimate_rounding(points, replicate).mean() / REPLICATES
    value, magnitude = float(values.mean()), float(abs(values).mean())
    # The standard error ignores what no draw has hit: a narrow feature, or a heavy tail.
    missed_height, deviations = cubature.feature_height, abs(values - value)
    if deviations.max() > 8 * deviations.mean() + 20 * f.epsilon * magnitude:
        if _estimate_tail_index(deviations.ravel()) > MAX_TAIL_INDEX:
            return FAILED
        missed_height = max(missed_height, deviations.max() / 4)
    if cubature.unsampled_value is not None:
        missed_height = max(missed_height, abs(cubature.unsampled_value - value))
    error = STANDARD_ERRORS * values.mean(1).std(ddof=1) / math.sqrt(REPLICATES)
    error += MISSED_DRAWS * missed_height / values.size + rounding + 20 * f.epsilon * magnitude
    return value, error, magnitude


def _estimate_tail_index(deviations: Floats) -> float:
    """Hill's estimator of the Pareto shape. The mean does not exist from 1 on."""
    largest = np.sort(deviations)[-min(math.isqrt(len(deviations)), 128) :]
    return float(np.log(largest / largest[0]).mean())


@functools.lru_cache(1)
def _generate_sobol(dimension: int, power: int, seed: int) -> NDArray[np.int64]:
    """As integers, so that each replicate is a random digital shift of them."""
    points = qmc.Sobol(dimension, bits=SOBOL_BITS, seed=seed).random_base2(power)
    return (points * (1 << SOBOL_BITS)).astype(np.int64)
