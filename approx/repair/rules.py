"""The rewrite rules. Each is an identity between two patterns.

Most rules split one function into a leading part and a small one. The normal form then cancels the
leading parts, however the formula was spelled. On the right, `simplify(x)` is x after symbolic
cancellation, `hold(x)` is x that the normal form leaves as it is, and `expand_log(x)` is ln x with
`LOG_RULES` applied.
"""

from typing import NamedTuple


class RewriteRule(NamedTuple):
    """`left` equals `right` wherever both are defined.

    Attributes
    ----------
    comment
        For the emitted source.
    non_negative
        The variables that must be provably non-negative.
    mask
        The variables that must be zeros and ones, or the rule would be true but useless.
    """

    left: str
    right: str
    comment: str = ""
    non_negative: str = ""
    mask: str = ""


def _make_rules(
    comment: str, *identities: str, non_negative: str = "", mask: str = ""
) -> list[RewriteRule]:
    sides = (identity.partition(" = ") for identity in identities)
    return [RewriteRule(left, right, comment, non_negative, mask) for left, _, right in sides]


_SCALE = "where(max(abs(a)) == 0, 1, max(abs(a)))"
_SOFTMAX_DIVERGENCE = (
    "hold(softmax(a) * expm1_minus_x(log_softmax(b) - log_softmax(a))) + softmax(a) - softmax(b)"
)
LOCAL_RULES = (
    *_make_rules(
        "expm1 keeps the digits of exp(x) - 1 near x = 0.",
        "exp(a) = 1 + expm1(a)",
        "exp2(a) = 1 + expm1(log(2) * a)",
    ),
    *_make_rules(
        "A power or a product near 1 is 1 + expm1 of its logarithm.",
        "prod(a) = 1 + expm1(sum(log1p(simplify(a - 1))))",
        "a ** b = 1 + expm1(b * log1p(simplify(a - 1)))",
        non_negative="a",
    ),
    *_make_rules(
        "log1p keeps the digits of a base near 1.",
        "a ** b = exp(b * log1p(simplify(a - 1)))",
        non_negative="a",
    ),
    *_make_rules(
        "log1p keeps the digits of a logarithm whose argument is near 1.",
        "log(a) = log1p(simplify(a - 1))",
        "log(a) = log_near_one(a, simplify(a - 1))",
        "log2(a) = log1p(simplify(a - 1)) / log(2)",
        "log10(a) = log1p(simplify(a - 1)) / log(10)",
        "xlogy(a, b) = xlog1py(a, simplify(b - 1))",
        "xlogy(a, b) = a * log_near_one(where(a == 0, 1, b), simplify(b - 1))",
    ),
    *_make_rules(
        "In log space, no intermediate value overflows or underflows.",
        "log(a) = expand_log(a)",
        "log1p(a) = expand_log(1 + a)",
    ),
    *_make_rules(
        "In log space, no intermediate value overflows or underflows.",
        "a / b = exp(simplify(expand_log(a / b)))",
        "a * b = exp(simplify(expand_log(a * b)))",
        "a ** b = exp(b * expand_log(a))",
        "sqrt(a) = exp(expand_log(a) / 2)",
        non_negative="ab",
    ),
    *_make_rules(
        "The linear term is split off, so that it cancels symbolically.",
        "log1p(a) = a + log1p_minus_x(a)",
        "expm1(a) = a + expm1_minus_x(a)",
        "exp(a) = 1 + a + expm1_minus_x(a)",
    ),
    *_make_rules(
        "The factor that vanishes is split off, so that it cancels symbolically.",
        "expm1(a) = a * expm1_over_x(a)",
        "log1p(a) = a * log1p_over_x(a)",
        "expm1(2 * a) = expm1(a) * (exp(a) + 1)",
        "sin(a) = 2 * sin(a / 2) * cos(a / 2)",
    ),
    *_make_rules(
        "A half-angle identity avoids the cancellation near 0.",
        "cos(a) = 1 - 2 * sin(a / 2) ** 2",
        "cos(a) = 2 * cos(a / 2) ** 2 - 1",
        "cosh(a) = 1 + 2 * sinh(a / 2) ** 2",
        "cos(a) = 1 - sin(a) * tan(a / 2)",
        "arccos(a) = 2 * arcsin(sqrt(simplify(1 - a) / 2))",
        "arccosh(a) = 2 * arcsinh(sqrt(simplify(a - 1) / 2))",
    ),
    *_make_rules(
        "The angle addition formula avoids rounding the sum of the angles.",
        "sin(a + b) = sin(a) * cos(b) + cos(a) * sin(b)",
        "cos(a + b) = cos(a) * cos(b) - sin(a) * sin(b)",
    ),
    *_make_rules(
        "A Pythagorean identity avoids the cancellation near 1.",
        "cos(a) ** 2 = 1 - sin(a) ** 2",
        "sin(a) ** 2 = 1 - cos(a) ** 2",
        "tanh(a) ** 2 = 1 - 4 * sigmoid(2 * a) * sigmoid(-2 * a)",
        "cosh(a) ** 2 = 1 + sinh(a) ** 2",
    ),
    *_make_rules(
        "The complement is computed directly, and not by subtraction from 1.",
        "sigmoid(a) = 1 - sigmoid(-a)",
        "tanh(a) = 1 - 2 * sigmoid(-2 * a)",
        "tanh(a) = 2 * sigmoid(2 * a) - 1",
        "erf(a) = 1 - erfc(a)",
        "erf(a) = erfc(-a) - 1",
        "erfc(a) = 1 - erf(a)",
        "ndtr(a) = 1 - ndtr(-a)",
        "softplus(a) = a + softplus(-a)",
    ),
    *_make_rules(
        "The other classes are summed, and not found by subtraction from the total.",
        "softmax(a) = 1 - sum_other_classes(softmax(a))",
        "max(a) = sum(a) - min(sum_other_classes(a))",
        "sum(a ** 2) = sum(a) ** 2 - hold(sum(a * sum_other_classes(a)))",
    ),
    *_make_rules(
        "The library's own function neither overflows nor cancels.",
        "exp(a) / (1 + exp(a)) = sigmoid(a)",
        "b / (1 + exp(a)) = b * sigmoid(-a)",
        "exp(a) / (exp(a) + exp(b)) = sigmoid(a - b)",
        "exp(a) / sum(exp(a)) = softmax(a)",
        "exp(a) + exp(-a) = 2 * cosh(a)",
        "exp(a) - exp(-a) = 2 * sinh(a)",
        "exp(a) = 2 * cosh(a) - exp(-a)",
        "sinh(a) / cosh(a) = tanh(a)",
        "(exp(a) - exp(-a)) / (exp(a) + exp(-a)) = tanh(a)",
        "(exp(a) - 1) / (exp(a) + 1) = tanh(a / 2)",
        "log(a + sqrt(a ** 2 + 1)) = arcsinh(a)",
        "exp(a ** 2) * erfc(a) = erfcx(a)",
    ),
    *_make_rules(
        "Scaling keeps the squares from overflowing or underflowing.",
        "sqrt(a ** 2 + b ** 2) = hypot(a, b)",
        "sqrt(a ** 2 + 1) = hypot(a, 1)",
        f"sqrt(sum(a ** 2)) = {_SCALE} * sqrt(sum((a / {_SCALE}) ** 2))",
        f"sqrt(mean(a ** 2)) = {_SCALE} * sqrt(mean((a / {_SCALE}) ** 2))",
    ),
    *_make_rules(
        "The exponentials are combined before they can overflow.",
        "exp(a) * exp(b) = exp(simplify(a + b))",
        "exp(a) / exp(b) = exp(simplify(a - b))",
        "exp(a) ** b = exp(a * b)",
        "expm1(a) = -exp(a) * expm1(-a)",
    ),
    *_make_rules(
        "Multiplying by the conjugate turns the difference into a sum.",
        "sqrt(a) - b = simplify(a - b ** 2) / (sqrt(a) + b)",
        "b - sqrt(a) = simplify(b ** 2 - a) / (sqrt(a) + b)",
        "sqrt(a) + b = simplify(a - b ** 2) / (sqrt(a) - b)",
        "sqrt(a) = 1 + hold(simplify(a - 1) / (sqrt(a) + 1))",
        "hypot(a, b) = a + hold(b * (b / (hypot(a, b) + a)))",
    ),
    *_make_rules(
        "Shifting by the maximum keeps exp in range, and log1p keeps the small classes.",
        "exp(a) = exp(a - max(a)) * exp(max(a))",
        "logsumexp(a) = max(a) + log_sum_exp_shifted(a - max(a))",
        "log_softmax(a) = hold(a - max(a) - log_sum_exp_shifted(a - max(a)))",
        "a - logsumexp(a) = hold(a - max(a) - log_sum_exp_shifted(a - max(a)))",
    ),
    *_make_rules(
        "Two passes: the mean is subtracted before the products are summed.",
        "sum(a ** 2) = hold(sum((a - mean(a)) ** 2)) + sum(a) ** 2 / count(a)",
        "mean(a ** 2) = hold(mean((a - mean(a)) ** 2)) + mean(a) ** 2",
        "sum(a * b) = hold(sum((a - mean(a)) * (b - mean(b)))) + sum(a) * mean(b)",
        "mean(a * b) = hold(mean((a - mean(a)) * (b - mean(b)))) + mean(a) * mean(b)",
    ),
    *_make_rules(
        "The difference is taken before it is squared.",
        "sum(a * b) = (sum(a ** 2) + sum(b ** 2) - hold(sum((a - b) ** 2))) / 2",
        "a ** 2 - b ** 2 = simplify(a - b) * (a + b)",
    ),
    *_make_rules(
        "xlogy defines 0 * log(0) as 0.",
        "a * log(b) = xlogy(a, b)",
        "a * log1p(b) = xlog1py(a, b)",
        "a * log(b / c) = xlogy(a, b) - xlogy(a, c)",
    ),
    *_make_rules(
        "With p - q split off, each term of a divergence is non-negative, so none cancels.",
        "xlogy(a, a / where(a == 0, 1, b)) = divergence_term(a, b) + a - b",
        "a * log(a / b) = divergence_term(a, b) + a - b",
        "a * (log(a) - log(b)) = divergence_term(a, b) + a - b",
        non_negative="ab",
    ),
    *_make_rules(
        "With p - q split off, each term of a divergence is non-negative, so none cancels.",
        f"softmax(a) * (log_softmax(a) - log_softmax(b)) = {_SOFTMAX_DIVERGENCE}",
        f"softmax(a) * (log(softmax(a)) - log(softmax(b))) = {_SOFTMAX_DIVERGENCE}",
        f"softmax(a) * log(softmax(a) / softmax(b)) = {_SOFTMAX_DIVERGENCE}",
    ),
    *_make_rules(
        "A zero weight masks its factor, which may be infinite or NaN.",
        "a * b = where(a == 0, 0, a * b)",
        non_negative="a",
    ),
    *_make_rules(
        "The entries where the mask is 1 are simplified separately.",
        "a - b = hold(a * simplify(1 - b) - (1 - a) * b)",
        "b - a = hold((1 - a) * b - a * simplify(1 - b))",
        mask="a",
    ),
    *_make_rules(
        "The gamma function's recurrence lets its values cancel symbolically.",
        "gammaln(a + 1) = gammaln(a) + log(a)",
        "digamma(a + 1) = digamma(a) + 1 / a",
        non_negative="a",
    ),
)
"""Tried at and around an operation that has a large local error."""

DIFFERENCE_RULES = (
    *_make_rules(
        "A difference of logarithms is log1p of the relative difference.",
        "log(a) - log(b) = log1p(simplify(a - b) / b)",
        "log(a) - log(b) = log_near_one(a / b, simplify(a - b) / b)",
        "log1p(a) - log1p(b) = log1p(simplify(a - b) / (1 + b))",
        "softplus(a) - softplus(b) = log1p(sigmoid(b) * expm1(simplify(a - b)))",
        "logsumexp(a) - logsumexp(b) = log1p(sum(softmax(b) * expm1(simplify(a - b))))",
        "log_softmax(a) - log_softmax(b)"
        " = simplify(a - b) - log1p(sum(softmax(b) * expm1(simplify(a - b))))",
    ),
    *_make_rules(
        "Multiplying by the conjugate turns the difference into a sum.",
        "sqrt(a) - sqrt(b) = simplify(a - b) / (sqrt(a) + sqrt(b))",
        "c / sqrt(a) - c / sqrt(b) = c * simplify(b - a) / (a * sqrt(b) + b * sqrt(a))",
        "cbrt(a) - cbrt(b) = simplify(a - b) / (cbrt(a) * (cbrt(a) + cbrt(b)) + cbrt(b) ** 2)",
    ),
    *_make_rules(
        "The common factor is taken out, and expm1 computes the rest.",
        "exp(a) - exp(b) = exp(b) * expm1(simplify(a - b))",
        "a ** c - b ** c = b ** c * expm1(c * log1p(simplify(a - b) / b))",
        "sigmoid(a) - sigmoid(b) = sigmoid(b) * sigmoid(-a) * expm1(simplify(a - b))",
    ),
    *_make_rules(
        "A trigonometric identity moves the subtraction into the argument.",
        "sin(a) - sin(b) = 2 * cos(simplify((a + b) / 2)) * sin(simplify((a - b) / 2))",
        "cos(a) - cos(b) = -2 * sin(simplify((a + b) / 2)) * sin(simplify((a - b) / 2))",
        "tan(a) - tan(b) = sin(simplify(a - b)) / (cos(a) * cos(b))",
        "arctan(a) - arctan(b) = arctan2(simplify(a - b), 1 + a * b)",
        "sinh(a) - sinh(b) = 2 * cosh(simplify((a + b) / 2)) * sinh(simplify((a - b) / 2))",
        "cosh(a) - cosh(b) = 2 * sinh(simplify((a + b) / 2)) * sinh(simplify((a - b) / 2))",
        "tanh(a) - tanh(b) = sinh(simplify(a - b)) / (cosh(a) * cosh(b))",
    ),
    *_make_rules(
        "The upper tails are subtracted, and not the values near 1.",
        "erf(a) - erf(b) = erfc(b) - erfc(a)",
        "ndtr(a) - ndtr(b) = ndtr(-b) - ndtr(-a)",
    ),
    *_make_rules(
        "The difference of digammas is computed from the difference of their arguments.",
        "digamma(a) - digamma(b) = digamma_difference(b, simplify(a - b))",
        "shifted_digamma_remainder(a) - shifted_digamma_remainder(b)"
        " = digamma_remainder_difference(b, simplify(a - b))",
        non_negative="ab",
    ),
)
"""For any two calls of one function, however far apart: one becomes the other plus `right`."""

LOG_RULES = (
    *_make_rules(
        "",
        "log(exp(a)) = a",
        "log(sigmoid(a)) = log_sigmoid(a)",
        "log(1 - sigmoid(a)) = log_sigmoid(-a)",
        "log(softmax(a)) = log_softmax(a)",
        "log(1 + exp(a)) = softplus(a)",
        "log(1 - exp(a)) = log_one_minus_exp(a)",
        "log(exp(a) - 1) = a + log_one_minus_exp(-a)",
        "log(expm1(a)) = a + log_one_minus_exp(-a)",
        "log(exp(a) - exp(b)) = a + log_one_minus_exp(simplify(b - a))",
        "log(cosh(a)) = abs(a) + softplus(-2 * abs(a)) - log(2)",
        "log(sinh(a)) = a + log_one_minus_exp(-2 * a) - log(2)",
        "log(1 - tanh(a) ** 2) = log(4) + log_sigmoid(2 * a) + log_sigmoid(-2 * a)",
        "log(ndtr(a)) = log_ndtr(a)",
        "log(erfc(a)) = log(2) + log_ndtr(-sqrt(2) * a)",
        "log(1 + erf(a)) = log(2) + log_ndtr(sqrt(2) * a)",
        "log(gamma(a)) = gammaln(a)",
        "log(i0(a)) = abs(a) + log(i0e(a))",
        "log(sqrt(a)) = expand_log(a) / 2",
        "log(take_along_axis(a, b)) = take_along_axis(expand_log(a), b)",
    ),
    *_make_rules(
        "",
        "log(a * b) = expand_log(a) + expand_log(b)",
        "log(a / b) = expand_log(a) - expand_log(b)",
        "log(a + b) = logaddexp(expand_log(a), expand_log(b))",
        "log(sum(a)) = logsumexp(expand_log(a))",
        "log(cumsum(a)) = logcumsumexp(expand_log(a))",
        "log(mean(a)) = logsumexp(expand_log(a)) - log(count(a))",
        "log(prod(a)) = sum(expand_log(a))",
        non_negative="ab",
    ),
    *_make_rules("", "log(a ** b) = b * expand_log(a)", non_negative="a"),
)
"""The first that matches is applied."""

STIRLING_RULES = _make_rules(
    "The large terms of Stirling's formula cancel, which leaves the remainders.",
    "digamma(a + 1) = log(a) + shifted_digamma_remainder(a)",
    "digamma(a) = log(a) + digamma_remainder(a)",
    "gammaln(a) = (a - 0.5) * log(a) - a + log(2 * pi) / 2 + log_gamma_remainder(a)",
    non_negative="a",
)
"""Applied to all the calls in a sum at once."""

TAYLOR_RULES = _make_rules(
    "Expanded about a nearby point, so that the leading terms cancel symbolically.",
    "gammaln(a + b) = gammaln(a) + digamma(a) * b + log_gamma_tail(a, b)",
    "digamma(a + b) = digamma(a) + digamma_increment(a, b)",
    "log(a + b) = log(a) + b / a + log1p_minus_x(b / a)",
    "log1p(a + b) = log1p(a) + b / (1 + a) + log1p_minus_x(b / (1 + a))",
    "exp(a + b) = exp(a) * (1 + b + expm1_minus_x(b))",
    "expm1(a + b) = expm1(a) + exp(a) * (b + expm1_minus_x(b))",
)
"""Applied to all the calls in a sum at once, where a is the expansion point and b the offset."""

ALL_RULES = (*LOCAL_RULES, *DIFFERENCE_RULES, *LOG_RULES, *STIRLING_RULES, *TAYLOR_RULES)
