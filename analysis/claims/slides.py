"""The claims of Arnavaz, Feragen, Krause and Loog's slides on information gain."""

from functools import partial

import numpy as np
import sympy

from analysis.claims.claim import (
    Claim,
    ClaimList,
    Finding,
    check_identities,
    judge_cases,
    judge_claim,
)
from analysis.claims.symbols import create_symbols
from analysis.studies import statistics
from analysis.studies.collection import Studies
from approx import logistic
from approx.logistic import laplace

MATCHED, MISMATCHED = "two-gaussians", "three-gaussians"
TOLERANCE = 0.02
"""A gap in probability, or a relative one, that counts as small."""
CLAIMS = ClaimList()


@CLAIMS.register("A Gaussian's entropy is k(1 + ln 2π)/2 + ½ ln det A⁻¹.", "slides")
def check_gaussian_entropy() -> Finding:
    x, precision = sympy.Symbol("x", real=True), create_symbols("a")
    log_density = sympy.log(precision / (2 * sympy.pi)) / 2 - precision * x**2 / 2
    density = sympy.sqrt(precision / (2 * sympy.pi)) * sympy.exp(-precision * x**2 / 2)
    entropy = -sympy.integrate(sympy.expand(density * log_density), (x, -sympy.oo, sympy.oo))
    stated = (1 + sympy.log(2 * sympy.pi) + sympy.log(1 / precision)) / 2
    return check_identities(
        [(entropy, stated)], "it along one eigenvector of A; entropies add over them"
    )


@CLAIMS.register("A new label lowers the entropy by ΔS = ½ ln(1 + m).", "slides")
def check_entropy_change() -> Finding:
    pairs, curvature = [], create_symbols("c")
    for size in (2, 3):
        x = sympy.Matrix(sympy.symbols(f"x:{size}"))
        matrix = sympy.Matrix(size, size, lambda i, j: sympy.Symbol(f"a{min(i, j)}{max(i, j)}"))
        updated = (matrix + curvature * x * x.T).det()
        pairs.append((updated, matrix.det() + curvature * (x.T * matrix.adjugate() * x)[0]))
    subject = "det(A + cxxᵀ) = (1 + c·xᵀA⁻¹x) det A in 2 and 3 dimensions, with the MAP held fixed"
    return check_identities(pairs, subject)


def compute_refitted_gains(copies: int) -> tuple[float, float, float, float]:
    """The formula's ΔS at x = 1, the true ΔS for the labels 0 and 1, and their expectation."""
    inputs, targets = np.ones((4 * copies, 1)), np.tile([1, 1, 1, 0], copies)
    before = laplace.fit(inputs, targets, 1.0)
    moments = before.logit_moments(np.ones((1, 1)))
    extended_inputs = np.ones((len(inputs) + 1, 1))
    zero, one = (
        before.entropy - laplace.fit(extended_inputs, np.append(targets, t), 1.0).entropy
        for t in (0, 1)
    )
    p = logistic.predictive(*moments).item()
    return logistic.information_gain(*moments).item(), zero, one, (1 - p) * zero + p * one


@CLAIMS.register("ΔS does not depend on the new label.", "slides")
def check_label_independence() -> Finding:
    few, (formula, zero, one, expected) = compute_refitted_gains(1), compute_refitted_gains(250)
    return judge_cases(
        abs(zero - one) < TOLERANCE * formula,
        abs(expected - formula) < TOLERANCE * formula,
        "Refitting after the labels 1, 1, 1, 0 at "
        f"x = 1 gives ΔS = {few[1]:.4f} for a new 0 and {few[2]:.4f} for a new 1, against the "
        f"formula's {few[0]:.4f}. With 1,000 such labels they are {zero / formula:.2f} and "
        f"{one / formula:.2f} times the formula, and their expectation is {expected / formula:.3f} "
        "times it.",
        conditional="It is true only while the MAP is held fixed, or of the expectation over the "
        "label, which is what picks a sample.",
    )


@CLAIMS.register("The moderated output approximates the predictive probability.", "slides")
def check_moderated_output() -> Finding:
    mean, variance = np.meshgrid(np.linspace(-30, 0, 301), np.geomspace(1e-2, 1e4, 121))
    moderated, exact = logistic.moderated(mean, variance), logistic.predictive(mean, variance)
    absolute = np.abs(moderated - exact).max()
    tail = logistic.moderated(-10, 4) / logistic.predictive(-10, 4)
    return judge_cases(
        np.abs(moderated / exact - 1).max() < TOLERANCE,
        absolute < TOLERANCE,
        f"It is at most {absolute:.4f} off for |mean| ≤ 30 and variance up to 1e4, and "
        f"{tail:.1f} times the exact probability at mean −10, variance 4.",
        conditional="It is good in absolute terms, but not for small probabilities.",
    )


@CLAIMS.register("To leading order, ΔS and the Evi-BALD score are both m/2.", "both sources")
def check_leading_order() -> Finding:
    mean, v = sympy.Symbol("mu", real=True), create_symbols("v")
    p = 1 / (1 + sympy.exp(-mean))
    m = p * (1 - p) * v
    gain_derivative = (sympy.log(1 + m) / 2).diff(v).subs(v, 0)
    # Equation 4 of Evi-BALD, with the leading term of the variance of σ(logit).
    taylor = p.diff(mean) ** 2 * v / 2 * (1 / p + 1 / (1 - p))
    ratio = logistic.bald(2, 1e-4) / logistic.information_gain(2, 1e-4)
    verdict, algebra = check_identities(
        [(gain_derivative * v, m / 2), (taylor, m / 2)], "both expansions"
    )
    return judge_claim(
        verdict == "holds" and abs(ratio - 1) < TOLERANCE,
        f"{algebra} At mean 2 and variance 1e-4, exact BALD is {ratio:.5f} times ΔS.",
    )


def check_beats_random(studies: Studies, name: str) -> Finding:
    """Conditional if only one of accuracy and log-loss is shown to improve."""
    accuracy, loss = [
        statistics.compare_with_random(studies[name].results, "information-gain", column)
        for column in ("accuracy", "log_loss")
    ]
    evidence = (
        f"On {name}, over {accuracy.seeds} seeds and the whole curve, it differs from random by "
        f"{statistics.format_difference(accuracy)} "
        f"points of accuracy ({accuracy.verdict}) and {loss.difference:+.3f} ± "
        f"{loss.high - loss.difference:.3f} nats of log-loss ({loss.verdict})."
    )
    if accuracy.verdict == loss.verdict == "no difference shown":
        return Finding("untested", evidence)
    gains = accuracy.verdict == "higher", loss.verdict == "lower"
    return judge_cases(all(gains), any(gains), evidence)


def list_study_claims(studies: Studies) -> list[Claim]:
    """`studies` holds runs of the logistic protocol on `MATCHED` and `MISMATCHED`."""
    return [
        Claim(
            "Information gain beats random sampling when the model matches the data.",
            "slides, experiments",
            partial(check_beats_random, studies, MATCHED),
        ),
        Claim(
            "It still beats random sampling when the model does not match.",
            "a question that the slides leave open",
            partial(check_beats_random, studies, MISMATCHED),
        ),
    ]
