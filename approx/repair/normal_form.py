"""Symbolic cancellation: a term as a sum of monomials, and such a sum as a term again.

Coefficients are exact. A sum over classes is distributed over its terms, and the factors that do
not vary with the class are moved out of it, so that distant terms meet.
"""

import math
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from fractions import Fraction

from approx.repair.ranges import Ranges
from approx.repair.terms import ARITHMETIC, Term, as_term, list_subterms, make_count, make_term

type Monomial = tuple[tuple[Term, int], ...]
"""Atoms with their exponents, in sorted order."""
type Polynomial = dict[Monomial, Fraction]

MAX_MONOMIAL_COUNT, MAX_EXPANDED_POWER = 200, 8
NEGLIGIBLE = Fraction(1, 2**140)
"""Constants such as ln 2 are rounded, so coefficients that agree this closely are equal."""
ALGEBRAIC_OPS = frozenset({*ARITHMETIC, "power", "reduce_sum", "mean"})


class TooLargeError(ValueError):
    """An expansion has more than `MAX_MONOMIAL_COUNT` terms."""


def _multiply_monomials(*monomials: Monomial) -> Monomial:
    exponents: dict[Term, int] = {}
    for monomial in monomials:
        for atom, exponent in monomial:
            exponents[atom] = exponents.get(atom, 0) + exponent
    factors = (factor for factor in exponents.items() if factor[1])
    return tuple(sorted(factors, key=lambda factor: factor[0].sort_key))


def _is_transcendental(term: Term) -> bool:
    if term.op in (*ALGEBRAIC_OPS, "reduce_max", "cast", "index", "rint", "take_along_axis"):
        return any(map(_is_transcendental, term.inputs))
    return term.is_array and bool(term.inputs)


@dataclass
class NormalForm:
    """One normalisation.

    Attributes
    ----------
    targets
        A product is multiplied out if it contains one of these.
    opaque
        Terms that stay atoms.
    splits_logs
        Whether the logarithm of a quotient of positive terms becomes a difference.
    has_cancelled
        Whether some monomial has vanished so far.
    """

    ranges: Ranges
    targets: Collection[Term] = ()
    opaque: Collection[Term] = ()
    splits_logs: bool = False
    has_cancelled: bool = False
    atoms: dict[Hashable, Term] = field(default_factory=dict)
    summands: dict[Term, Monomial] = field(default_factory=dict)
    expansions: dict[tuple[Term, bool], Polynomial] = field(default_factory=dict)
    reaches_target: dict[Term, bool] = field(default_factory=dict)

    def normalize_term(self, term: Term, distributes: bool = False) -> Term:
        return self.build_term(self.expand(term, distributes))

    def combine_fractions(self, term: Term) -> Term:
        """Over a common denominator, with the numerator multiplied out."""
        polynomial, denominator = self.expand(term, True), dict[Term, int]()
        for monomial in polynomial:
            for atom, exponent in monomial:
                denominator[atom] = max(denominator.get(atom, 0), -exponent)
        common = _multiply_monomials(tuple(denominator.items()))
        numerator: Polynomial = {}
        for monomial, coefficient in polynomial.items():
            product: Polynomial = {(): coefficient}
            for atom, exponent in _multiply_monomials(monomial, common):
                product = self._multiply_polynomials(product, self.expand(atom**exponent, True))
            numerator = self._add_polynomials(numerator, product)
        return self.build_term(numerator) / self._build_product(common, Fraction(1))

    def _add_polynomials(self, first: Polynomial, second: Polynomial, sign: int = 1) -> Polynomial:
        total = dict(first)
        for monomial, coefficient in second.items():
            total[monomial] = total.get(monomial, 0) + sign * coefficient
            if monomial in first and abs(total[monomial]) <= NEGLIGIBLE * abs(coefficient):
                del total[monomial]
                self.has_cancelled = True
        return total

    def _multiply_polynomials(self, first: Polynomial, second: Polynomial) -> Polynomial:
        if (count := len(first) * len(second)) > MAX_MONOMIAL_COUNT:
            raise TooLargeError(
                f"a product has {count} terms; expected at most {MAX_MONOMIAL_COUNT}"
            )
        total: Polynomial = {}
        for monomial, factor in first.items():
            row = {
                _multiply_monomials(monomial, x): factor * coefficient
                for x, coefficient in second.items()
            }
            total = self._add_polynomials(total, row)
        return total

    def _make_atom(self, term: Term) -> Polynomial:
        """Calls whose arguments differ only in spelling are one atom."""
        key: Hashable = term
        if term.inputs and term.op != "size":
            linear_form = NormalForm(self.ranges)
            parts = (term,) if term.op in ("add", "subtract") else term.inputs
            polynomials = tuple(frozenset(linear_form._expand_linear(x).items()) for x in parts)
            key = "add" if term.op == "subtract" else term.op, term.attribute, polynomials
        return {((self.atoms.setdefault(key, term), 1),): Fraction(1)}

    def _expand_linear(self, term: Term) -> Polynomial:
        match term.op, term.inputs:
            case (("add" | "subtract"), (a, b)):
                sign = 1 if term.op == "add" else -1
                return self._add_polynomials(self._expand_linear(a), self._expand_linear(b), sign)
            case ("multiply", (a, b)) | ("multiply", (b, a)) if a.number is not None:
                return self._multiply_polynomials({(): a.number}, self._expand_linear(b))
            case "divide", (a, b) if b.number:
                return self._multiply_polynomials({(): 1 / b.number}, self._expand_linear(a))
        return {((term, 1),): Fraction(1)} if term.number is None else {(): term.number}

    def _contains_target(self, term: Term) -> bool:
        if term not in self.reaches_target:
            is_target = term in self.targets or (self.splits_logs and term.op == "log")
            self.reaches_target[term] = is_target or (
                term.op in ALGEBRAIC_OPS and any(map(self._contains_target, term.inputs))
            )
        return self.reaches_target[term]

    def expand(self, term: Term, distributes: bool) -> Polynomial:
        if (term, distributes) not in self.expansions:
            self.expansions[term, distributes] = self._compute_expansion(term, distributes)
        return self.expansions[term, distributes]

    def _expand_factor(self, term: Term, distributes: bool) -> Polynomial:
        if distributes:
            return self.expand(term, True)
        had_cancelled, polynomial = self.has_cancelled, self.expand(term, False)
        if len(polynomial) <= 1:
            return polynomial
        self.has_cancelled = had_cancelled
        return self._make_atom(term)

    def _expand_power(self, base: Term, exponent: int, distributes: bool) -> Polynomial:
        if base.op == "sqrt" and exponent >= 2:
            return self.expand(base.inputs[0] ** (exponent // 2) * base ** (exponent % 2), True)
        if base.op == "multiply" and exponent < 0 and base not in self.opaque:
            return self._multiply_polynomials(
                *(self._expand_power(x, exponent, False) for x in base.inputs)
            )
        polynomial = self._expand_factor(base, distributes and 0 < exponent <= MAX_EXPANDED_POWER)
        if len(polynomial) == 1:
            ((monomial, coefficient),) = polynomial.items()
            powers = tuple((atom, power * exponent) for atom, power in monomial)
            return {_multiply_monomials(powers): coefficient**exponent}
        if exponent < 0:
            return self._make_atom(base**exponent)
        product: Polynomial = {(): Fraction(1)}
        for _ in range(exponent):
            product = self._multiply_polynomials(product, polynomial)
        return product

    def _compute_expansion(self, term: Term, distributes: bool) -> Polynomial:
        if term.number is not None:
            return {(): term.number} if term.number else {}
        if term in self.opaque:
            return {((term, 1),): Fraction(1)}
        is_product = term.op in ("multiply", "divide", "power", "xlogy")
        distributes |= is_product and self._contains_target(term)
        match term.op, term.inputs:
            case (("add" | "subtract"), (a, b)):
                sign = 1 if term.op == "add" else -1
                return self._add_polynomials(
                    self.expand(a, distributes), self.expand(b, distributes), sign
                )
            case "negative", (a,):
                return self._add_polynomials({}, self.expand(a, distributes), -1)
            case ("multiply", (a, b)) | ("multiply", (b, a)) if a.number is not None:
                return self._multiply_polynomials({(): a.number}, self.expand(b, distributes))
            case "multiply", (a, b):
                return self._multiply_polynomials(
                    *(self._expand_factor(x, distributes) for x in (a, b))
                )
            case "divide", (a, b):
                is_constant = b.number is not None
                expand = self.expand if is_constant else self._expand_factor
                return self._multiply_polynomials(
                    expand(a, distributes), self._expand_power(b, -1, False)
                )
            case "power", (a, b) if b.number is not None and b.number in range(-32, 33):
                return self._expand_power(a, int(b.number), distributes)
            case (("reduce_sum" | "mean"), (a,)):
                return self._expand_sum(term, self.expand(a, distributes))
            case "xlogy", (a, b) if self.splits_logs and self.ranges.is_positive(b):
                return self.expand(a * make_term("log", b), True)
            case "log", (Term(op="divide", inputs=(a, b)),) if self.splits_logs:
                if self.ranges.is_positive(a) and self.ranges.is_positive(b):
                    return self.expand(make_term("log", a) - make_term("log", b), distributes)
        return self._make_atom(term)

    def _expand_sum(self, term: Term, summand: Polynomial) -> Polynomial:
        axes, total = term.attribute, dict[Monomial, Fraction]()
        count = make_count(term.inputs[0], axes)
        for monomial, coefficient in summand.items():
            varying = tuple(x for x in monomial if x[0].varies_along(axes))
            fixed = tuple(x for x in monomial if not x[0].varies_along(axes))
            factor = self._build_product(varying, Fraction(1))
            repeats = count / make_count(factor, axes) if varying else count
            repeats = as_term(1) if factor.shape == term.inputs[0].shape and varying else repeats
            is_normalized = factor.op == "softmax" and factor.attribute == axes
            if varying and not is_normalized:
                atom = make_term("reduce_sum", factor, attribute=axes)
                self.summands[atom] = varying
                fixed = _multiply_monomials(fixed, ((atom, 1),))
            repeats = repeats / count if term.op == "mean" else repeats
            product = self._multiply_polynomials({fixed: coefficient}, self.expand(repeats, False))
            total = self._add_polynomials(total, product)
        return total

    def build_term(self, polynomial: Polynomial) -> Term:
        return self._factor_polynomial(self._merge_sums(self._complement_classes(polynomial)))

    def _complement_classes(self, polynomial: Polynomial) -> Polynomial:
        """The total less one class is the sum of the other classes."""
        result = dict(polynomial)
        for monomial, coefficient in polynomial.items():
            for atom, _ in monomial:
                if atom not in self.summands or len(atom.attribute or ()) != 1:
                    continue
                rest = _multiply_monomials(monomial, ((atom, -1),))
                partner = _multiply_monomials(rest, self.summands[atom])
                if monomial in result and result.get(partner) == -coefficient:
                    others = make_term("sum_other_classes", *atom.inputs, attribute=atom.attribute)
                    del result[monomial], result[partner]
                    result[_multiply_monomials(rest, ((others, 1),))] = coefficient
                    self.has_cancelled = True
        return result

    def _merge_sums(self, polynomial: Polynomial) -> Polynomial:
        """Sums over the same axes, with the same cofactor, become one reduction."""
        groups: dict[Hashable, list[tuple[Monomial, Term]]] = {}
        for monomial in polynomial:
            sums = [atom for atom, power in monomial if power == 1 and atom in self.summands]
            if sums:
                cofactor = _multiply_monomials(monomial, ((sums[-1], -1),))
                key = cofactor, sums[-1].attribute, sums[-1].inputs[0].shape
                groups.setdefault(key, []).append((monomial, sums[-1]))
        result = dict(polynomial)
        for members in (group for group in groups.values() if len(group) > 1):
            summand = {self.summands[atom]: result.pop(monomial) for monomial, atom in members}
            monomial, atom = members[0]
            merged = make_term("reduce_sum", self.build_term(summand), attribute=atom.attribute)
            product = _multiply_monomials(monomial, ((atom, -1), (merged, 1)))
            result = self._add_polynomials(result, {product: Fraction(1)})
        return result

    def _factor_polynomial(self, polynomial: Polynomial) -> Term:
        """Take out common factors, function values first, and add the simplest terms first."""
        remaining, parts = dict(polynomial), list[tuple[Term, bool]]()
        while True:
            counts = Counter(
                (atom, 1 if exponent > 0 else -1)
                for monomial in remaining
                for atom, exponent in monomial
            )
            shared = [factor for factor, count in counts.items() if count > 1]
            if not shared:
                break
            atom, sign = max(
                shared, key=lambda x: (_is_transcendental(x[0]), counts[x], x[0].sort_key)
            )
            members = [x for x in remaining if dict(x).get(atom, 0) * sign > 0]
            exponent = sign * min(abs(dict(x)[atom]) for x in members)
            is_negative = all(remaining[x] < 0 for x in members)
            quotient = {
                _multiply_monomials(x, ((atom, -exponent),)): remaining.pop(x) * (-1) ** is_negative
                for x in members
            }
            cofactor, power = self._factor_polynomial(quotient), atom ** abs(exponent)
            parts.append((cofactor * power if sign > 0 else cofactor / power, is_negative))
        parts += [
            (self._build_product(x, abs(coefficient)), coefficient < 0)
            for x, coefficient in remaining.items()
        ]
        numbers = [part for part in parts if not part[0].is_array]
        if len(parts) > len(numbers) > 1:
            parts = [part for part in parts if part[0].is_array] + [(_add_parts(numbers), False)]
        return _add_parts(parts)

    @staticmethod
    def _build_product(monomial: Monomial, coefficient: Fraction) -> Term:
        is_unit_fraction = coefficient.numerator == 1 and coefficient.denominator < 10**6
        scale = 1 if is_unit_fraction and monomial else coefficient
        numerator = math.prod((x**n for x, n in monomial if n > 0), start=as_term(scale))
        divisors = (x**-n for x, n in monomial if n < 0)
        return numerator / math.prod(divisors, start=as_term(scale / coefficient))


def _rank_summand(term: Term) -> tuple[bool, bool, bool, tuple[int, int]]:
    """Inputs come first, since their differences are often exact; then numbers; then the rest."""
    return _is_transcendental(term), not term.is_array, term.op == "constant", term.sort_key


def _add_parts(parts: list[tuple[Term, bool]]) -> Term:
    """Each part is a term and whether it is subtracted."""
    total = as_term(0)
    for term, is_negative in sorted(parts, key=lambda x: _rank_summand(x[0])):
        total = total - term if is_negative else total + term
    return total


def simplify_term(term: Term, ranges: Ranges) -> Term:
    """The least expanded form in which something cancels, or else the term itself."""
    for distributes in (False, True):
        form = NormalForm(ranges)
        simplified = form.normalize_term(term, distributes)
        if form.has_cancelled:
            return simplified
    if any(x.op == "divide" for x in list_subterms(term, lambda x: x.op in ALGEBRAIC_OPS)):
        form = NormalForm(ranges)
        simplified = form.combine_fractions(term)
        if form.has_cancelled:
            return simplified
    collected = NormalForm(ranges).normalize_term(term)
    return min(term, collected, key=lambda x: len(list_subterms(x)))
