"""Each step of the Evi-BALD paper's appendices A and B. The right sides are the paper's."""

from collections.abc import Callable
from functools import partial

import sympy
from sympy import log

from analysis.claims.claim import Claim, Pairs, check_identities
from analysis.claims.symbols import (
    SymbolicDirichlet,
    check_each_k,
    compute_entropy,
    compute_moment,
    create_symbols,
)

a, b, x = create_symbols("a b x")
h = compute_entropy([x, 1 - x])


def compute_mean() -> sympy.Expr:
    return compute_moment([a, b], [1, 0])


def compute_variance() -> sympy.Expr:
    return compute_moment([a, b], [2, 0]) - compute_mean() ** 2


def compute_curvature() -> sympy.Expr:
    return h.diff(x, 2).subs(x, compute_mean())


def create_binary_claim(statement: str, pairs: Callable[[], Pairs]) -> Claim:
    return Claim(
        statement, "appendix A", lambda: check_identities(pairs(), "it for symbolic a and b")
    )


def create_categorical_claim(statement: str, pairs: Callable[[SymbolicDirichlet], Pairs]) -> Claim:
    return Claim(statement, "appendix B", partial(check_each_k, pairs))


def list_marginal_moment_pairs(d: SymbolicDirichlet) -> Pairs:
    """A distribution on [0, 1] is determined by its moments, so compare E[μ₁ˢ]."""
    s, others = create_symbols("s"), d.total - d.alpha[0]
    marginal = compute_moment(d.alpha, [s] + [0] * (d.classes - 1))
    return [(marginal, compute_moment([d.alpha[0], others], [s, 0]))]


def list_quadratic_form_pairs(d: SymbolicDirichlet) -> Pairs:
    form = (d.offset.T * d.substitute_mean(d.hessian) * d.offset)[0]
    return [(form, -sum(offset**2 / p for offset, p in zip(d.offset, d.mean, strict=True)))]


CLAIMS = (
    create_binary_claim(
        "The predictive probabilities are a/(a + b) and b/(a + b).",
        lambda: [(compute_mean(), a / (a + b)), (compute_moment([a, b], [0, 1]), b / (a + b))],
    ),
    create_binary_claim(
        "The gradient is h′(μ) = ln((1 − μ)/μ).", lambda: [(h.diff(x), log(1 - x) - log(x))]
    ),
    create_binary_claim(
        "The first-order term has the expectation 0.", lambda: [(compute_mean() - a / (a + b), 0)]
    ),
    create_binary_claim(
        "The Hessian is h″(μ) = −1/(μ(1 − μ)), and −(a + b)²/(ab) at the mean.",
        lambda: [
            (h.diff(x, 2), -1 / (x * (1 - x))),
            (compute_curvature(), -((a + b) ** 2) / (a * b)),
        ],
    ),
    create_binary_claim(
        "The Beta variance is ab/((a + b)²(a + b + 1)).",
        lambda: [(compute_variance(), a * b / ((a + b) ** 2 * (a + b + 1)))],
    ),
    create_binary_claim(
        "The second-order term is −1/(2(a + b + 1)).",
        lambda: [(compute_curvature() * compute_variance() / 2, -1 / (2 * (a + b + 1)))],
    ),
    create_categorical_claim(
        "The predictive probabilities are pₖ = αₖ/α₀.",
        lambda d: zip(d.mean, (alpha / d.total for alpha in d.alpha), strict=True),
    ),
    create_categorical_claim(
        "The entropy's gradient is −ln μₖ − 1.",
        lambda d: [(d.entropy.diff(mu), -log(mu) - 1) for mu in d.mu],
    ),
    create_categorical_claim(
        "The Hessian is diagonal, with the entries −1/μₖ.",
        lambda d: zip(d.hessian, sympy.diag(*(-1 / mu for mu in d.mu)), strict=True),
    ),
    create_categorical_claim("The quadratic form is −Σ (μₖ − pₖ)²/pₖ.", list_quadratic_form_pairs),
    create_categorical_claim("Each μₖ is Beta(αₖ, α₀ − αₖ).", list_marginal_moment_pairs),
    create_categorical_claim(
        "The variance of μₖ is pₖ(1 − pₖ)/(α₀ + 1).",
        lambda d: [
            (d.compute_covariance(k, k), p * (1 - p) / (d.total + 1)) for k, p in enumerate(d.mean)
        ],
    ),
    create_categorical_claim(
        "The sum over classes of Var(μₖ)/pₖ is (K − 1)/(α₀ + 1).",
        lambda d: [(sum(d.compute_variance_ratios()), (d.classes - 1) / (d.total + 1))],
    ),
)
