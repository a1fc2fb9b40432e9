"""What the Evi-BALD paper says of its approximation's quality, judged on certified values."""

import itertools
import math
from collections.abc import Sequence

from analysis.claims.claim import ClaimList, Finding, judge_cases, judge_claim
from analysis.claims.symbols import compute_entropy, create_symbols
from approx import reference

TOTALS = (1e2, 1e4, 1e6, 1e9)
TOLERANCE = 0.01
"""An error, in nats or relative, that counts as small."""
CLAIMS = ClaimList()


def compute_relative_error(alpha: Sequence[float], order: int = 2) -> float:
    exact = reference.bald(alpha)
    return float(abs(reference.taylor_bald(alpha, order=order) - exact) / exact)


@CLAIMS.register("The entropy is strictly concave inside the simplex.", "section 3")
def check_concavity() -> Finding:
    x = create_symbols("x")
    curvature = compute_entropy([x]).diff(x, 2)
    return judge_claim(
        curvature.is_negative, f"SymPy gives each summand the curvature {curvature}."
    )


@CLAIMS.register(
    "Smoothness guarantees that the higher-order terms can be controlled.", "section 3"
)
def check_higher_orders() -> Finding:
    orders = (2, 4, 6, 20)
    flat, sharp = (
        [compute_relative_error(alpha, n) for n in orders] for alpha in ([1, 2], [1e3, 2e3])
    )
    return judge_cases(
        flat[-1] < flat[0],
        sharp[-1] < sharp[0],
        f"At (1, 2), orders {orders} are off by {', '.join(f'{error:.0%}' for error in flat)}. "
        f"At (1000, 2000), order 2 is off by {sharp[0]:.0e} and order 4 by {sharp[1]:.0e}.",
        conditional="R₃ itself has proven bounds, but smoothness does not make the series "
        "converge: it diverges whenever some pₖ < ½. More terms help while every αₖ is well above "
        "the order.",
    )


@CLAIMS.register(
    "The approximation is good at large α₀, in absolute error.", "section 6, appendices A and B"
)
def check_absolute_error() -> Finding:
    rows = [
        [total - (classes - 1) * floor, *[floor] * (classes - 1)]
        for classes, total in itertools.product((2, 10, 50), TOTALS)
        for floor in (1e-6, 0.01, 1, total / classes)
    ]
    max_ratio = max(abs(reference.remainder(row)) * 2 * sum(row) / len(row) for row in rows)
    return judge_claim(
        max_ratio <= 1,
        f"On {len(rows)} rows with α₀ from 1e2 to 1e9, |R| reaches {max_ratio:.2f} of K/(2α₀).",
        holds="|R| falls with α₀ whatever the shape of α.",
    )


@CLAIMS.register(
    "The approximation is good at large α₀, in relative error.", "section 6, appendices A and B"
)
def check_relative_error() -> Finding:
    total = TOTALS[-1]
    balanced = compute_relative_error([total / 4, 3 * total / 4])
    at_one, lower = compute_relative_error([total, 1]), compute_relative_error([total, 0.01])
    return judge_cases(
        max(at_one, lower) < TOLERANCE,
        balanced < TOLERANCE,
        f"At 1e9·(¼, ¾) the error is {balanced:.0e}; "
        f"at (1e9, 1) it is {at_one:.1%}, and at (1e9, 0.01) it is {lower:.0%}.",
        conditional="It needs every αₖ to be large, not their sum.",
    )


@CLAIMS.register("The approximation can be poor at small α₀.", "section 6")
def check_small_total() -> Finding:
    small, large = [0.01] * 10, [100.0] * 10
    scores = reference.decompose(small)
    return judge_claim(
        compute_relative_error(small) > TOLERANCE > compute_relative_error(large),
        f"At ten times 0.01, T = {scores.taylor_bald:.2f} against I = {scores.bald:.2f}, where no "
        f"score can pass ln 10 = {math.log(10):.2f}. At ten times 100 the error is "
        f"{compute_relative_error(large):.2%}.",
    )
