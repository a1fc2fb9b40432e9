"""Entropy and Dirichlet expectations as SymPy expressions, from their definitions."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import sympy
from sympy import Expr, gamma, log

from analysis.claims.claim import Finding, Pairs, check_identities

CLASS_COUNTS = (2, 3, 4)
FOR_EACH_K = "for symbolic α at K = 2, 3 and 4"
_integrate = cache(sympy.integrate)


def create_symbols(names: str) -> Any:
    """Create a positive symbol, or a tuple of them."""
    return sympy.symbols(names, positive=True)


def compute_entropy(probabilities: Sequence[Expr]) -> Expr:
    return -sum(p * log(p) for p in probabilities)


def compute_moment(alpha: Sequence[Expr], powers: Sequence[Expr]) -> Expr:
    """E[Π μₖ^powerₖ]: a ratio of two of the Dirichlet's normalising constants."""
    factorials = math.prod(gamma(a + n) / gamma(a) for a, n in zip(alpha, powers, strict=True))
    return sympy.expand_func(factorials * gamma(sum(alpha)) / gamma(sum(alpha) + sum(powers)))


def compute_log_moment(a: Expr, b: Expr) -> Expr:
    """E[μ ln μ] under Beta(a, b), which is the derivative of E[μˢ] at s = 1."""
    s = create_symbols("s")
    return compute_moment([a, b], [s, 0]).diff(s).subs(s, 1)


class SymbolicDirichlet:
    """μ ~ Dir(α), with symbolic parameters."""

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.alpha = create_symbols(f"alpha1:{classes + 1}")
        self.mu = create_symbols(f"mu1:{classes + 1}")
        self.total = sum(self.alpha)
        self.mean = [self.compute_expectation(mu) for mu in self.mu]
        self.entropy = compute_entropy(self.mu)
        self.hessian = sympy.hessian(self.entropy, self.mu)
        self.offset = sympy.Matrix(self.mu) - sympy.Matrix(self.mean)

    def compute_expectation(self, polynomial: Expr) -> Expr:
        terms = sympy.Poly(polynomial, *self.mu, domain="EX").terms()
        return sympy.factor(
            sum(factor * compute_moment(self.alpha, powers) for powers, factor in terms)
        )

    def substitute_mean(self, expression: Expr) -> Expr:
        return expression.subs(dict(zip(self.mu, self.mean, strict=True)))

    def compute_covariance(self, j: int, k: int) -> Expr:
        return sympy.factor(
            self.compute_expectation(self.mu[j] * self.mu[k]) - self.mean[j] * self.mean[k]
        )

    def compute_variance_ratios(self) -> list[Expr]:
        return [self.compute_covariance(k, k) / self.mean[k] for k in range(self.classes)]

    def compute_half_trace(self) -> Expr:
        """½ tr(∇²H · Cov), with both matrices in full."""
        covariance = sympy.Matrix(self.classes, self.classes, self.compute_covariance)
        return (self.substitute_mean(self.hessian) * covariance).trace() / 2


get_dirichlet = cache(SymbolicDirichlet)


def check_each_k(list_pairs: Callable[[SymbolicDirichlet], Pairs], subject: str = "it") -> Finding:
    pairs = (pair for classes in CLASS_COUNTS for pair in list_pairs(get_dirichlet(classes)))
    return check_identities(pairs, f"{subject} {FOR_EACH_K}")


def integrate_beta(function: Expr, x: Expr, a: int, b: int) -> Expr:
    """E[function(x)] under Beta(a, b), by direct integration."""
    density = x ** (a - 1) * (1 - x) ** (b - 1)
    return _integrate_unit_interval(function * density, x) / _integrate_unit_interval(density, x)


def _integrate_unit_interval(function: Expr, x: Expr) -> Expr:
    """Integrate term by term, to cache the few slow powers and logarithms that recur."""
    terms = (
        term.as_independent(x, as_Add=False) for term in sympy.Add.make_args(function.expand())
    )
    return sum(factor * _integrate(rest, (x, 0, 1)) for factor, rest in terms)
