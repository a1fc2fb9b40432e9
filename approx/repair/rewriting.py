"""The rewrites that are tried around an operation with a large local error."""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from approx.backends.conversion import copy_to_host
from approx.graph.nodes import RealArray
from approx.repair.evaluation import FloatEvaluator, unfold_term
from approx.repair.normal_form import ALGEBRAIC_OPS, NormalForm, TooLargeError, simplify_term
from approx.repair.objective import Objective
from approx.repair.patterns import Bindings, instantiate_pattern, match_pattern, parse_pattern
from approx.repair.ranges import Ranges
from approx.repair.regimes import make_select
from approx.repair.rules import (
    DIFFERENCE_RULES,
    LOCAL_RULES,
    LOG_RULES,
    STIRLING_RULES,
    TAYLOR_RULES,
    RewriteRule,
)
from approx.repair.series import propose_series
from approx.repair.terms import (
    Term,
    as_term,
    list_subterms,
    make_term,
    map_consumers,
    replace_subterms,
    transform_term,
)

ADDITIVE_OPS = frozenset({"add", "subtract", "negative", "reduce_sum", "mean"})
REMAINDER_OPS = ("log_gamma_remainder", "digamma_remainder", "shifted_digamma_remainder")
EXPANSION_POINTS, MAX_OFFSET = (1, 0, 2), 0.3


class Note(NamedTuple):
    """A comment for the source, and the term that the rewrite introduced."""

    comment: str
    term: Term


class Rewrite(NamedTuple):
    """A whole formula after a rewrite. `features` may tell where it is better than before."""

    term: Term
    notes: tuple[Note, ...]
    features: tuple[Term, ...] = ()


def release_holds(term: Term) -> Term:
    return transform_term(term, lambda x: x.inputs[0] if x.op == "hold" else x)


def _list_connected(scope: Term) -> list[Term]:
    """The arrays that are joined to `scope` by arithmetic and sums alone."""
    connected = list_subterms(scope, lambda x: x is scope or x.op in ALGEBRAIC_OPS)
    return [x for x in connected if x.is_array]


def match_rule(rule: RewriteRule, term: Term, ranges: Ranges) -> Iterator[Bindings]:
    for bindings in match_pattern(parse_pattern(rule.left), term, {}):
        signed = (bindings[name] for name in rule.non_negative if name in bindings)
        masks = (bindings[name] for name in rule.mask)
        if all(map(ranges.is_non_negative, signed)) and all(map(ranges.is_mask, masks)):
            yield {"axes": (-1,)} | bindings


def apply_rule(rule: RewriteRule, bindings: Bindings, ranges: Ranges) -> Term:
    """The right side of a rule."""

    def expand_log(argument: Term) -> Term:
        term = make_term("log", argument)
        for log_rule in LOG_RULES:
            for log_bindings in match_rule(log_rule, term, ranges):
                return apply_rule(log_rule, log_bindings, ranges)
        return term

    macros = {"simplify": lambda x: simplify_term(x, ranges), "expand_log": expand_log}
    return instantiate_pattern(parse_pattern(rule.right), bindings, macros)


@dataclass
class Rewriter:
    """Proposes rewrites of `root`, which fails on the inputs `failures`."""

    root: Term
    ranges: Ranges
    objective: Objective
    failures: dict[str, RealArray]

    def __post_init__(self) -> None:
        self.parents = map_consumers(self.root)
        self.evaluator: FloatEvaluator = self.objective.make_evaluator(self.failures, False)
        self.visited: set[Hashable] = set()

    def _find_ancestor(self, term: Term, is_included: Callable[[Term], bool]) -> Term:
        parent = next(filter(is_included, self.parents.get(term, [])), None)
        return term if parent is None else self._find_ancestor(parent, is_included)

    def _is_new(self, *key: Hashable) -> bool:
        is_new = key not in self.visited
        self.visited.add(key)
        return is_new

    def propose_rewrites(self, culprit: Term) -> Iterator[Rewrite]:
        def is_linear(term: Term) -> bool:
            is_scaled = term.op == "multiply" and not all(x.is_array for x in term.inputs)
            return term.op in ADDITIVE_OPS or is_scaled

        linear_scope = self._find_ancestor(culprit, is_linear)
        algebraic_scope = self._find_ancestor(culprit, lambda x: x.op in ALGEBRAIC_OPS)
        scopes = list(dict.fromkeys([culprit, linear_scope, algebraic_scope]))
        proposers = (self._cancel_terms, self._split_stirling, self._pair_calls)
        expanders = (self._expand_about_point, self._expand_series)
        for scope, propose in itertools.product(scopes, (*proposers, *expanders)):
            if self._is_new(scope, propose.__name__):
                with suppress(TooLargeError):
                    yield from propose(scope)
        for term in dict.fromkeys(
            [*_list_connected(culprit), *self.parents.get(culprit, []), *scopes]
        ):
            with suppress(TooLargeError):
                yield from self._apply_local_rules(term, scopes)

    def _make_rewrite(
        self, scope: Term, new: Term, *notes: Note, features: Sequence[Term] = ()
    ) -> Rewrite:
        released = tuple(Note(x.comment, release_holds(x.term)) for x in notes)
        term = replace_subterms(self.root, {scope: release_holds(new)})
        return Rewrite(term, released, tuple(map(release_holds, features)))

    def _cancel_terms(self, scope: Term) -> Iterator[Rewrite]:
        comment = "Equal terms are cancelled symbolically."
        if scope.op == "select":
            new = make_select(scope.inputs, self.objective)
            comment = "Each branch gets a safe input, or the unselected one makes the gradient NaN."
            yield self._make_rewrite(scope, new, Note(comment, new))
            return
        for distributes in (False, True):
            new = NormalForm(self.ranges).normalize_term(scope, distributes)
            yield self._make_rewrite(scope, new, Note(comment, new))
        new = NormalForm(self.ranges).combine_fractions(scope)
        comment = "Over a common denominator, equal terms cancel symbolically."
        yield self._make_rewrite(scope, new, Note(comment, new))

    def _normalize_replaced(
        self,
        scope: Term,
        replacements: dict[Term, Term],
        opaque: Collection[Term] = (),
        splits_logs: bool = False,
    ) -> Term:
        form = NormalForm(self.ranges, set(replacements.values()), opaque, splits_logs)
        return form.normalize_term(replace_subterms(scope, replacements))

    def _apply_local_rules(self, term: Term, scopes: Sequence[Term]) -> Iterator[Rewrite]:
        for rule in LOCAL_RULES:
            for bindings in match_rule(rule, term, self.ranges):
                new = apply_rule(rule, bindings, self.ranges)
                if new is term or new.shape != term.shape:
                    continue
                if new.op == "select":
                    new = make_select(new.inputs, self.objective)
                note = Note(rule.comment, new)
                yield self._make_rewrite(term, new, note)
                for scope in scopes:
                    if self._is_new(scope, term, new) and term in list_subterms(scope):
                        yield self._make_rewrite(
                            scope, self._normalize_replaced(scope, {term: new}), note
                        )

    @np.errstate(all="ignore")
    def _get_values(self, term: Term) -> RealArray:
        return np.asarray(copy_to_host(self.evaluator.evaluate(term)), float)

    def _list_differences(self, scope: Term) -> Iterator[tuple[dict[Term, Term], Note]]:
        """Ways to write one call as another call of the same function, plus their difference."""
        calls = [
            x for x in _list_connected(scope) if x.op not in ADDITIVE_OPS and x.op != "multiply"
        ]
        for first, second in itertools.permutations(calls, 2):
            if first.op != second.op or not _can_broadcast(first, second):
                continue
            for rule in DIFFERENCE_RULES:
                for bindings in match_rule(rule, first - second, self.ranges):
                    difference = make_term("hold", apply_rule(rule, bindings, self.ranges))
                    for old, new in ((first, second + difference), (second, first - difference)):
                        if new.shape == old.shape:
                            yield {old: new}, Note(rule.comment, difference)

    def _pair_calls(self, scope: Term) -> Iterator[Rewrite]:
        for replacement, note in self._list_differences(scope):
            yield self._make_rewrite(scope, self._normalize_replaced(scope, replacement), note)

    def _split_stirling(self, scope: Term) -> Iterator[Rewrite]:
        connected, variants = _list_connected(scope), []
        for rules in (STIRLING_RULES, STIRLING_RULES[1:]):
            replacements: dict[Term, Term] = {}
            for term, rule in itertools.product(connected, rules):
                for bindings in match_rule(rule, term, self.ranges):
                    replacements.setdefault(term, apply_rule(rule, bindings, self.ranges))
            if replacements and replacements not in variants:
                variants.append(replacements)
        opaque = _find_opaque_arguments(connected)
        for replacements, splits_logs in itertools.product(variants, (False, True)):
            new = self._normalize_replaced(
                scope, replacements, opaque=opaque, splits_logs=splits_logs
            )
            if not self._is_new(scope, new):
                continue
            note = Note(STIRLING_RULES[0].comment, new)
            yield self._make_rewrite(scope, new, note)
            # The logarithms that are left may cancel, so that the split alone gains nothing.
            for replacement, other_note in self._list_differences(new):
                paired = self._normalize_replaced(new, replacement, opaque=opaque)
                yield self._make_rewrite(scope, paired, note, other_note)

    def _expand_series(self, scope: Term) -> Iterator[Rewrite]:
        for condition, series, comment in propose_series(scope, self.objective):
            new = make_select([condition, series, scope], self.objective)
            yield self._make_rewrite(scope, new, Note(comment, condition))

    def _expand_about_point(self, scope: Term) -> Iterator[Rewrite]:
        """Where the failing inputs are near a simple point, or near each other."""
        remainders = {x: unfold_term(x) for x in _list_connected(scope) if x.op in REMAINDER_OPS}
        opaque = _find_opaque_arguments(list_subterms(replace_subterms(scope, remainders)))
        unfolded = (
            self._normalize_replaced(scope, remainders, opaque=opaque) if remainders else scope
        )
        rules = {rule.left.partition("(")[0]: rule for rule in TAYLOR_RULES}
        calls = [x for x in _list_connected(unfolded) if x.op in rules]
        atoms = {
            atom: None
            for call in calls
            for atom in list_subterms(
                call.inputs[0], lambda x: x.op in ALGEBRAIC_OPS and x not in opaque
            )
            if atom.is_array and (atom.op not in ALGEBRAIC_OPS or atom in opaque)
        }
        for points in self._guess_points(list(atoms)):
            offsets = {x: make_term("hold", x - point) for x, point in points.items()}
            shifted = {x: points[x] + offset for x, offset in offsets.items()}
            zeros, replacements = dict.fromkeys(offsets.values(), as_term(0)), dict(shifted)
            for call in calls:
                argument = self._normalize_replaced(call.inputs[0], shifted)
                point = replace_subterms(argument, zeros)
                if point is not argument:
                    bindings = {"a": point, "b": simplify_term(argument - point, self.ranges)}
                    replacements[call] = apply_rule(rules[call.op], bindings, self.ranges)
            new = self._normalize_replaced(unfolded, replacements)
            distance = sum(map(abs, offsets.values()), start=as_term(0))
            yield self._make_rewrite(
                scope, new, Note(TAYLOR_RULES[0].comment, new), features=[distance]
            )

    def _guess_points(self, atoms: Sequence[Term]) -> list[dict[Term, Term]]:
        guesses: list[dict[Term, Term]] = []
        values = {x: np.atleast_1d(self._get_values(x)) for x in atoms}
        for row in range(max(map(len, values.values()), default=0)):
            row_values = {x: value[row % len(value)] for x, value in values.items()}
            constants, others = {}, dict[Term, Term]()
            for index, (atom, value) in enumerate(row_values.items()):
                for point in EXPANSION_POINTS:
                    if abs(value - point).max() < MAX_OFFSET:
                        constants[atom] = as_term(point)
                for other in (
                    x for x in atoms[:index] if x.shape == atom.shape and x not in others
                ):
                    if np.allclose(value, row_values[other], MAX_OFFSET, 0):
                        others[atom] = other
            guesses += [x for x in (constants, others) if x and x not in guesses]
        return guesses[:3]


def _find_opaque_arguments(calls: Sequence[Term]) -> set[Term]:
    """Arguments such as y + (1 − y)·α, whose terms would cancel if they were multiplied out."""
    return {
        argument
        for argument in (x.inputs[0] for x in calls if x.op in ("gammaln", "digamma"))
        for term in list_subterms(argument, lambda x: x.op in ALGEBRAIC_OPS and x.is_elementwise)
        if term.op == "multiply" and all(factor.is_array for factor in term.inputs)
    }


def _can_broadcast(first: Term, second: Term) -> bool:
    pairs = zip(reversed(first.shape), reversed(second.shape), strict=False)
    return all(a == b or 1 in (a, b) for a, b in pairs)
