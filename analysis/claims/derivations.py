"""The Evi-BALD paper's equations and propositions."""

from collections.abc import Sequence
from functools import cache

import sympy
from sympy import Expr, Rational, digamma, log

from analysis.claims.claim import ClaimList, Finding, check_identities, judge_cases, judge_claim
from analysis.claims.symbols import (
    CLASS_COUNTS,
    FOR_EACH_K,
    SymbolicDirichlet,
    check_each_k,
    compute_entropy,
    compute_log_moment,
    compute_moment,
    create_symbols,
    get_dirichlet,
    integrate_beta,
)
from approx import reference

EXAMPLES = ((2, 3, 5), (1, 1), (1, 1, 1, 7))
EXAMPLES_TEXT = ", ".join(map(str, EXAMPLES))
CLAIMS = ClaimList()


@cache
def integrate_terms(alpha: Sequence[int]) -> tuple[Expr, Expr, Expr]:
    """I, the expected quadratic term and E[R₃], each integrated over the Beta marginals."""
    x, total = create_symbols("x"), sum(alpha)
    information = quadratic = remainder = 0
    for a in alpha:
        p, summand = Rational(a, total), -x * log(x)
        taylor = [
            summand.diff(x, n).subs(x, p) * (x - p) ** n / sympy.factorial(n) for n in range(3)
        ]
        information += integrate_beta(x * (log(x) - log(p)), x, a, total - a)
        quadratic += integrate_beta(taylor[2], x, a, total - a)
        remainder += integrate_beta(summand - sum(taylor), x, a, total - a)
    return information, quadratic, remainder


@CLAIMS.register("BALD is the predictive entropy minus the expected entropy.", "equation 1")
def check_mutual_information() -> Finding:
    weights, rows = create_symbols("w1:4"), [create_symbols(f"p{j}_1:3") for j in range(3)]
    models = list(zip(weights, rows, strict=True))
    mean = [sum(w * row[k] for w, row in models) for k in range(2)]
    definition = sum(
        w * p * (log(p) - log(mean[k])) for w, row in models for k, p in enumerate(row)
    )
    difference = compute_entropy(mean) - sum(w * compute_entropy(row) for w, row in models)
    return check_identities(
        [(definition, difference)], "it from the definition, for any mixture of three"
    )


@CLAIMS.register("Plugging in the Type-II estimate gives the mutual information.", "equation 2")
def check_plug_in() -> Finding:
    def compute_information(first: list[int], second: list[int]) -> float:
        """With equal totals, the mixture's mean is that of the summed parameters."""
        summed = [a + b for a, b in zip(first, second, strict=True)]
        return float(
            reference.predictive_entropy(summed)
            - reference.expected_entropy([first, second]).mean()
        )

    plug_in = float(reference.bald([9, 1]))
    point, mixture = compute_information([9, 1], [9, 1]), compute_information([9, 1], [1, 9])
    return judge_cases(
        abs(mixture - plug_in) < 1e-12,
        abs(point - plug_in) < 1e-12,
        f"At (9, 1) alone the true value is {point:.4f}; split evenly between (9, 1) and (1, 9) "
        f"it is {mixture:.4f}. The plug-in is {plug_in:.4f} for both.",
        conditional="It needs the paper's stated assumption, a posterior over α that is one point.",
    )


@CLAIMS.register("One hierarchical model gives BALD, with no sampling.", "proposition 3.1")
def check_single_model() -> Finding:
    error = max(abs(float(integrate_terms(row)[0]) - reference.bald(row)) for row in EXAMPLES)
    return judge_claim(
        error <= 1e-15,
        f"At α = {EXAMPLES_TEXT}, integration and the closed form differ by at most {error:.0e}.",
        holds="The score is a function of one model's α.",
    )


@CLAIMS.register("The expected entropy is intractable.", "sections 3 and 4, appendices A and B")
def check_intractability() -> Finding:
    a, b = create_symbols("a b")
    closed = a / (a + b) * (digamma(a + 1) - digamma(a + b + 1))
    if sympy.simplify(sympy.expand_func(compute_log_moment(a, b) - closed)) != 0:
        return Finding("untested", "SymPy did not confirm a closed form.")
    return Finding(
        "fails",
        "SymPy derives E[H] = Σ pₖ(ψ(α₀+1) − ψ(αₖ+1)) from the Beta moments. This closed form is "
        "in Malinin and Gales's Prior Networks (2018), which the paper cites.",
    )


@cache
def compute_expected_orders(d: SymbolicDirichlet) -> tuple[Expr, Expr]:
    """The expectations of the entropy's linear and quadratic terms about the mean."""
    gradient = d.substitute_mean(sympy.Matrix([d.entropy]).jacobian(d.mu))
    quadratic = d.offset.T * d.substitute_mean(d.hessian) * d.offset / 2
    linear = gradient * d.offset.applyfunc(d.compute_expectation)
    return linear[0], d.compute_expectation(quadratic[0])


@CLAIMS.register("E[H] is H at the mean, plus ½ tr(∇²H·Cov), plus E[R₃].", "equation 3")
def check_expansion() -> Finding:
    return check_each_k(
        lambda d: zip(compute_expected_orders(d), (0, d.compute_half_trace()), strict=True),
        "that the linear term vanishes and the quadratic is the trace,",
    )


@CLAIMS.register("That trace term is −½ Σ Var(Pₖ)/pₖ.", "after equation 3")
def check_trace() -> Finding:
    return check_each_k(lambda d: [(d.compute_half_trace(), -compute_variance_term(d))])


@CLAIMS.register("I = ½ Σ Var(Pₖ)/pₖ − E[R₃].", "equation 4")
def check_score_and_remainder() -> Finding:
    pairs = []
    for d in map(get_dirichlet, CLASS_COUNTS):
        information, remainder = derive_terms(d)
        pairs.append((information, compute_variance_term(d) - remainder))
    for row in EXAMPLES:
        d, (information, _, remainder) = get_dirichlet(len(row)), integrate_terms(row)
        variance_term = compute_variance_term(d).subs(dict(zip(d.alpha, row, strict=True)))
        pairs.append((information, variance_term - remainder))
    return check_identities(
        pairs, f"it {FOR_EACH_K}, and by integrating each term separately at α = {EXAMPLES_TEXT}"
    )


def compute_variance_term(d: SymbolicDirichlet) -> Expr:
    return sum(d.compute_variance_ratios()) / 2


def derive_terms(d: SymbolicDirichlet) -> tuple[Expr, Expr]:
    """I and E[R₃] from their definitions."""
    expected = -sum(compute_log_moment(a, d.total - a) for a in d.alpha)
    taylor = compute_entropy(d.mean) + sum(compute_expected_orders(d))
    return compute_entropy(d.mean) - expected, expected - taylor


@CLAIMS.register("I is the sum of the entropy's quadratic and higher terms.", "proposition 3.2")
def check_sum_of_terms() -> Finding:
    sums = [(i, quadratic + rest) for i, quadratic, rest in map(integrate_terms, EXAMPLES)]
    as_worded, negated = (
        check_identities([(i, sign * s) for i, s in sums], "") for sign in (1, -1)
    )
    information, terms = map(float, sums[0])
    return judge_cases(
        as_worded.verdict == "holds",
        negated.verdict == "holds",
        f"At α = {EXAMPLES[0]} the terms sum to {terms:.6f}, and I = {information:.6f}.",
        conditional="It is true with the sign of equation 4, which the wording leaves out.",
    )


@CLAIMS.register("To second order, the binary score is 1/(2(a + b + 1)).", "equation 5")
def check_binary_score() -> Finding:
    d = get_dirichlet(2)
    return check_identities(
        [(-d.compute_half_trace(), 1 / (2 * (d.total + 1)))],
        "that this is the second-order term (the paper prints α* for a*)",
    )


@CLAIMS.register("To second order, the score is (K − 1)/(2(α₀ + 1)).", "equation 6")
def check_categorical_score() -> Finding:
    return check_each_k(
        lambda d: [(-d.compute_half_trace(), (d.classes - 1) / (2 * (d.total + 1)))],
        "that this is the second-order term,",
    )


@CLAIMS.register(
    "Type-II likelihood determines the second-order distribution, and so α₀.", "sections 2.3 and 3"
)
def check_type_ii_scale() -> Finding:
    d, scale = get_dirichlet(3), create_symbols("c")

    def depends_on_scale(label_counts: list[int]) -> bool:
        likelihood = compute_moment([scale * a for a in d.alpha], label_counts)
        return bool(sympy.simplify(likelihood.diff(scale)) != 0)

    once, twice = depends_on_scale([1, 0, 0]), depends_on_scale([1, 1, 0])
    verbs = {True: "changes", False: "does not change"}
    return judge_claim(
        once,
        f"With one label per input, as in CIFAR-10, the likelihood is α_y/α₀, which {verbs[once]} "
        f"when α is scaled. With two labels for one input the likelihood {verbs[twice]}.",
        fails="α₀, which is all that the Taylor score sees, is left to the network's output "
        "function.",
    )
