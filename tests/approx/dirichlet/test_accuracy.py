import ast
import runpy
from pathlib import Path

import mpmath
import numpy as np
import pytest
from flint import arb

import approx
from approx import reference
from approx.dirichlet import coefficients
from approx.testing.inputs.regimes import REGIMES, restrict_regimes
from benchmarks.scaled_error import compute_scaled_error

NAMES = approx.Decomposition._fields
# Tighter than the documented 1e-14 and 1e-13, so that a small fault cannot hide.
TOLERANCE = dict.fromkeys(NAMES, 2e-15) | {"remainder": 2e-14}

# α, then E, I and R from mpmath at 300 digits.
KNOWN = [
    ([1, 1], 0.5, 0.1931471805599453, -0.02648051389327864),
    ([2, 3, 5], 0.9373015873015873, 0.09235142676298623, -0.001442335853895317),
    ([1] * 10, 1.928968253968254, 0.3736168390257917, 0.03547407006511738),
    ([1e6] + [1] * 9, 1.295334107049752e-4, 3.805024770662518e-6, 6.949302297874772e-7),
    ([1e15, 2e15, 3e15], 1.011404264707352, 1.666666666666666e-16, -4.629629629629625e-33),
    ([1e-3, 1e-20], 3.286266287101367e-20, 4.014066031461167e-16, 0.4995004995004991),
    ([1e-8, 2e-8, 3e-8], 6.031424551159781e-8, 1.011404204393106, -0.01140426439310262),
]


def assert_accurate(alpha, tolerance=TOLERANCE):
    truth, scores = reference.decompose(alpha), approx.decompose(alpha)
    for name, values in scores._asdict().items():
        errors = compute_scaled_error(name, values, truth, alpha)
        assert errors.max() <= tolerance[name], (name, alpha[errors.argmax()])


@pytest.mark.parametrize(("alpha", "expected", "bald", "remainder"), KNOWN)
@pytest.mark.parametrize("module", [approx, reference])
def test_scores_match_known_values(module, alpha, expected, bald, remainder):
    values = module.expected_entropy(alpha), module.bald(alpha)
    np.testing.assert_allclose(values, (expected, bald), rtol=2e-15)
    remainder_scale = abs(remainder) + module.taylor_bald(alpha) / (sum(alpha) + 1)
    assert abs(module.remainder(alpha) - remainder) <= 1e-14 * remainder_scale


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("magnitude_limit", [1e3, 1e100])
def test_float64_scores_are_accurate_in_every_regime(regime, magnitude_limit, rng):
    source = restrict_regimes(1 / magnitude_limit, magnitude_limit, np.float64)[regime]
    for classes, rows in ((2, 400), (3, 100), (10, 40), (40, 17), (10_000, 1)):
        assert_accurate(source.alpha(rng.random((rows, classes + 1)), np.float64))


@pytest.mark.parametrize("regime", REGIMES)
def test_float32_scores_are_accurate_in_every_regime(regime, rng):
    source = restrict_regimes(1e-30, 1e30, np.float32)[regime]
    for classes in (2, 10):
        alpha = source.alpha(rng.random((100, classes + 1)), np.float32)
        assert_accurate(alpha, dict.fromkeys(NAMES, 1e-6))


@pytest.mark.parametrize("classes", [15, 16, 17, 2047, 2048, 2049, 10_000])
def test_many_equal_terms_do_not_accumulate_rounding(classes):
    alpha = np.repeat(np.geomspace(1e-7, 1e7, 19)[:, None], classes, axis=1)
    assert_accurate(alpha)
    alpha[:, -1] *= 1e9
    assert_accurate(alpha)


def test_scores_at_zero_alpha_equal_their_limit():
    with_zeros = np.array([[0, 2, 3], [-0.0, 0.1, 0.3], [0, 0, 5]])
    assert_accurate(with_zeros)
    nearly = approx.decompose(with_zeros + 1e-80)
    np.testing.assert_allclose(approx.decompose(with_zeros), nearly, rtol=1e-14, atol=1e-70)
    assert approx.decompose([0, 0, 5])[:3] == (0, 0, 0)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_extremes_stay_finite_and_non_negative(dtype, rng):
    limits = np.finfo(dtype)
    tiny = limits.smallest_subnormal
    values = [0, tiny, 3 * tiny, limits.tiny, 1e-30, 0.6, 1, 1e30, limits.max / 3, limits.max]
    if dtype is np.float64:
        values += [1e-200, 1e-150, 1e154, 1e290, 1e300]
    for classes in (2, 3, 50):
        alpha = rng.choice(np.array(values, dtype), (3000, classes))
        scores = np.array(approx.decompose(alpha[alpha.any(axis=1)]))
        assert np.isfinite(scores).all()
        assert (scores[:4] >= 0).all()


def test_rescaled_rows_keep_their_values():
    assert_accurate(
        np.array([[1e308, 1.5e308], [1e-200, 3e-200], [1e-320, 2e-320], [1e300, 1e299]])
    )


def test_scores_are_accurate_across_the_rescaling_thresholds():
    assert_accurate(np.outer(np.geomspace(1e-290, 1e150, 221), [1, 3, 0.5]))


@pytest.mark.parametrize("row", [[3e40, 1e-25, 7.0], [0.3, 2.5], [1e15, 2e15, 3e15]])
def test_reference_values_equal_rounded_mpmath_values(row):
    """The oracle shares neither formulas nor arithmetic with `approx.reference`."""
    with mpmath.workdps(300):
        alpha, psi, classes = list(map(mpmath.mpf, row)), mpmath.digamma, len(row)
        total = sum(alpha)
        entropy = sum(a / total * mpmath.log(total / a) for a in alpha)
        expected_entropy = psi(total + 1) - sum(a / total * psi(a + 1) for a in alpha)
        bald, taylor = entropy - expected_entropy, (classes - 1) / (2 * (total + 1))
        differential_entropy = sum(mpmath.loggamma(a) - (a - 1) * psi(a) for a in alpha)
        differential_entropy += (total - classes) * psi(total) - mpmath.loggamma(total)
        expected = {
            "predictive_entropy": entropy,
            "expected_entropy": expected_entropy,
            "bald": bald,
            "taylor_bald": taylor,
            "remainder": taylor - bald,
            "epkl": (classes - 1) / total,
            "reverse_mutual_information": (classes - 1) / total - bald,
            "vacuity": classes / total,
            "differential_entropy": differential_entropy,
            "kl_divergence": -differential_entropy - mpmath.loggamma(classes),
        }
    actual = {name: function(row) for name, function in reference.QUANTITIES.items()}
    assert actual == {name: float(value) for name, value in expected.items()}
    assert reference.certify(lambda: reference.balls(row)) == list(reference.decompose(row))


@pytest.mark.parametrize("function", [reference.kl_divergence, reference.differential_entropy])
def test_reference_rejects_a_pole(function):
    with pytest.raises(ValueError, match="pole at 0"):
        function([0, 1])


def test_coefficients_are_what_the_script_generates():
    script = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "fit_coefficients.py"))
    assert ast.dump(ast.parse(script["generate_module"]())) == ast.dump(
        ast.parse(Path(coefficients.__file__).read_bytes())
    )


def test_certify_terminates_at_a_pole_and_at_a_tie():
    with pytest.raises(ValueError, match="pole"):
        reference.certify(lambda: [arb(0).digamma()])
    half_way = reference.certify(lambda: [(1 + arb(2) ** -53) / 3 * 3])
    assert half_way in ([1.0], [1 + 2**-52])
    with pytest.raises(ValueError, match="order must be"):
        reference.taylor_bald([1, 2], order=1)
