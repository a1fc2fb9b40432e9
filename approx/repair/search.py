"""A beam search for the cheapest term that passes on every case."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from approx.backends.validation import Floats
from approx.repair.normal_form import ALGEBRAIC_OPS, NormalForm, TooLargeError
from approx.repair.objective import (
    EVALUATION_ERRORS,
    Objective,
    compute_losses,
    estimate_cost,
    widen_term,
)
from approx.repair.ranges import Ranges
from approx.repair.regimes import join_by_regime
from approx.repair.rewriting import Note, Rewrite, Rewriter
from approx.repair.terms import (
    Term,
    as_term,
    list_outputs,
    list_subterms,
    make_term,
    replace_subterms,
)

BEAM_WIDTH, MAX_ROUND_COUNT, MAX_STALLED_ROUNDS = 2, 10, 3
CULPRIT_COUNT, MIN_LOCAL_ERROR_BITS, COMPLEMENT_COUNT = 4, 2, 3
COST_WEIGHT, WIDE_COST_FACTOR, MAX_COST_FACTOR = 0.03, 1.7, 40
MARGINAL_ERROR, MARGINAL_FRACTION = 1.5, 1e-3
WIDENED_OPS = ALGEBRAIC_OPS | {"log", "log1p", "exp", "expm1", "sqrt"}


@dataclass(frozen=True, eq=False)
class Candidate:
    """`errors` has, for each case, the error over the error allowed."""

    rewrite: Rewrite
    errors: Floats
    loss: float
    cost: float

    @property
    def term(self) -> Term:
        return self.rewrite.term


@dataclass
class BeamSearch:
    """It stops at `deadline`, in `time.monotonic`, with the best that it has found."""

    original: Term
    objective: Objective
    ranges: Ranges
    deadline: float
    max_cost: float = math.inf
    pool: dict[Term, Candidate | None] = field(default_factory=dict)
    expanded: set[Term] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.base_cost = max(estimate_cost(self.original), 10 * math.prod(self.original.shape))

    def find_best(
        self, seeds: Sequence[Rewrite], round_count: int = MAX_ROUND_COUNT
    ) -> Candidate | None:
        self.objective.reset_cache()
        self._add_candidates([Rewrite(self.original, ()), *seeds])
        if not self.pool[self.original]:
            return None
        stalled_count = 0
        for _ in range(round_count):
            best = self._rank_candidates()[0]
            if not best.loss or stalled_count == MAX_STALLED_ROUNDS or self._is_expired():
                break
            for candidate in self._select_beam():
                self._expand_candidate(candidate)
            self._join_regimes()
            stalled_count = (
                0 if self._rank_candidates()[0].loss < 0.9 * best.loss else stalled_count + 1
            )
            self.objective.reset_cache()
        return self._simplify_candidate(self._prune_regimes(self._rank_candidates()[0]))

    def _is_expired(self) -> bool:
        return time.monotonic() > self.deadline

    def _add_candidates(self, rewrites: Iterable[Rewrite], parent: Rewrite | None = None) -> None:
        for rewrite in rewrites:
            if self.pool and self._is_expired():
                return
            if rewrite.term in self.pool:
                continue
            if parent:
                notes, features = parent.notes + rewrite.notes, parent.features + rewrite.features
                rewrite = Rewrite(rewrite.term, notes, features)
            self.pool[rewrite.term] = self.measure_rewrite(rewrite)

    def measure_rewrite(self, rewrite: Rewrite) -> Candidate | None:
        cost = estimate_cost(rewrite.term)
        if rewrite.term is not self.original:
            if cost > min(self.max_cost, MAX_COST_FACTOR * self.base_cost):
                return None
            if _list_shapes(rewrite.term) != _list_shapes(self.original):
                return None
        if (errors := self.objective.measure_errors(rewrite.term)) is None:
            return None
        # A few cases within the search's own margin do not justify a more complex formula.
        is_passing = errors.max() <= MARGINAL_ERROR and (errors > 1).mean() <= MARGINAL_FRACTION
        loss = 0.0 if is_passing else float(compute_losses(errors).sum())
        return Candidate(rewrite, errors, loss, cost)

    def _weigh_loss(self, loss: float, cost: float) -> tuple[float, float]:
        return loss * (1 + COST_WEIGHT * cost / self.base_cost), cost

    def _rank_candidates(self) -> list[Candidate]:
        return sorted(
            filter(None, self.pool.values()), key=lambda x: self._weigh_loss(x.loss, x.cost)
        )

    def _rank_complements(self, best: Candidate) -> list[tuple[float, Candidate]]:
        """With the loss that would remain if each case took the better of the two."""
        pairs = [
            (float(compute_losses(np.minimum(best.errors, x.errors)).sum()), x)
            for x in self._rank_candidates()
        ]
        return sorted(pairs, key=lambda pair: self._weigh_loss(pair[0], pair[1].cost))

    def _select_beam(self) -> list[Candidate]:
        """The best that fail in different cases, and the best complement of the very best."""
        ranked, beam = self._rank_candidates(), dict[bytes, Candidate]()
        for candidate in (x for x in ranked if x.term not in self.expanded):
            if len(beam) < BEAM_WIDTH:
                beam.setdefault(np.round(compute_losses(candidate.errors) / 8).tobytes(), candidate)
        complements = (
            x for loss, x in self._rank_complements(ranked[0]) if loss < ranked[0].loss / 2
        )
        return [*beam.values(), *[x for x in complements if x.term not in self.expanded][:1]]

    def _expand_candidate(self, candidate: Candidate) -> None:
        if candidate.term in self.expanded or not candidate.loss:
            return
        self.expanded.add(candidate.term)
        failures = self.objective.select_failures(candidate.errors)
        rewriter = Rewriter(candidate.term, self.ranges, self.objective, failures)
        try:
            bits = self.objective.measure_local_errors(candidate.term, failures)
        except EVALUATION_ERRORS:
            return
        ordered = sorted(bits, key=lambda term: (bits[term], term.sort_key), reverse=True)
        culprits = [x for x in ordered[:CULPRIT_COUNT] if bits[x] >= MIN_LOCAL_ERROR_BITS]
        if not culprits or self.objective.has_gradient:
            # The fault may be in a derivative, which no local error of a value shows.
            fallbacks = [x for x in ordered if x.op == "select"] + ordered
            culprits = list(dict.fromkeys(culprits + fallbacks))[: 2 * CULPRIT_COUNT]
        for culprit in culprits:
            with suppress(*EVALUATION_ERRORS):
                self._add_candidates(rewriter.propose_rewrites(culprit), candidate.rewrite)
            if not self._rank_candidates()[0].loss:
                return

    def _join_regimes(self) -> None:
        ranked = self._rank_candidates()
        for best in dict.fromkeys([ranked[0], *filter(None, [self.pool[self.original]])]):
            complements = self._rank_complements(best)[:COMPLEMENT_COUNT]
            for complement in (x for loss, x in complements if loss < ranked[0].loss / 2):
                rewrites = best.rewrite, complement.rewrite
                notes = tuple(dict.fromkeys(note for x in rewrites for note in x.notes))
                terms = join_by_regime(
                    (best.term, complement.term),
                    (best.errors, complement.errors),
                    [feature for x in rewrites for feature in x.features],
                    self.objective,
                    self.ranges,
                )
                comment = "Each form is used where it is accurate."
                with suppress(*EVALUATION_ERRORS):
                    for term, condition in terms:
                        self._add_candidates([Rewrite(term, (*notes, Note(comment, condition)))])
                        if (joined := self.pool.get(term)) and not joined.loss:
                            break

    def _prune_regimes(self, best: Candidate) -> Candidate:
        """Remove each added `where` for which one branch alone is no less accurate."""
        unchanged = set(list_subterms(self.original))
        selects = [x for x in list_subterms(best.term) if x.op == "select" and x not in unchanged]
        for condition in dict.fromkeys(x.inputs[0] for x in selects):
            for outcome in () if self._is_expired() else (1, 0):
                term = replace_subterms(best.term, {condition: as_term(outcome)})
                notes = tuple(x for x in best.rewrite.notes if x.term is not condition)
                other = self.measure_rewrite(best.rewrite._replace(term=term, notes=notes))
                if other and other.loss <= best.loss and other.cost < best.cost:
                    return self._prune_regimes(other)
        return best

    def _simplify_candidate(self, best: Candidate) -> Candidate:
        """Take each normal form that is cheaper and no less accurate."""
        unchanged = set(list_subterms(self.original))
        for term in reversed(list_subterms(best.term)):
            if term.op in ALGEBRAIC_OPS and term not in unchanged and not self._is_expired():
                with suppress(TooLargeError):
                    new = replace_subterms(
                        best.term, {term: NormalForm(self.ranges).normalize_term(term)}
                    )
                    if estimate_cost(new) < best.cost:
                        other = self.measure_rewrite(best.rewrite._replace(term=new))
                        best = other if other and other.loss <= best.loss else best
        return best


def _list_shapes(term: Term) -> list[tuple[int, ...]]:
    return [x.shape for x in list_outputs(term)]


@dataclass
class RepairSearch:
    """The search in the user's dtype and, if that is narrower, in float64 too.

    Attributes
    ----------
    float_names
        The parameters that are floats. The first one gives the result its dtype.
    seeds
        The results of earlier runs, from which a run with more cases starts.
    """

    original: Term
    objective: Objective
    ranges: Ranges
    float_names: Sequence[str]
    seeds: list[Rewrite] = field(default_factory=list)

    def find_best(self, deadline: float, minimizes_cost: bool) -> Candidate | None:
        """Unless `minimizes_cost`, it takes the safest choice: everything in float64."""
        search = BeamSearch(self.original, self.objective, self.ranges, deadline)
        # JAX has no float64 unless its caller enables it.
        container = self.objective.container
        if container.dtype == "float64" or container.library == "jax" or not self.float_names:
            return self._store_seed(search.find_best(self.seeds))
        wide_search = replace(
            search, objective=replace(self.objective, is_wide=True), pool={}, expanded=set()
        )
        wide = self._store_seed(wide_search.find_best(self.seeds))
        self.objective.reset_cache()
        wide = wide and self._minimize_widening(wide, search, minimizes_cost)
        is_repaired = bool(wide and not wide.loss)
        if wide and is_repaired:
            if not minimizes_cost:
                return wide
            search.max_cost = wide.cost
        narrow = self._store_seed(search.find_best(self.seeds, 2 if is_repaired else 4))
        return min(filter(None, (narrow, wide)), key=lambda x: (x.loss, x.cost), default=None)

    def _store_seed(self, candidate: Candidate | None) -> Candidate | None:
        if candidate:
            self.seeds.append(candidate.rewrite)
        return candidate

    def _minimize_widening(
        self, wide: Candidate, search: BeamSearch, minimizes_cost: bool
    ) -> Candidate | None:
        """The cheapest choice of one subterm to widen that is as accurate as widening them all."""
        outputs = list_outputs(wide.term)
        parts = [x for x in list_subterms(wide.term) if x.is_array and x.op in WIDENED_OPS]
        singles = [(x,) for x in sorted(parts, key=estimate_cost) if x not in outputs]
        choices = [*singles * minimizes_cost, outputs]
        is_half = self.objective.container.dtype != "float32"
        result = None
        for chosen in choices:
            for dtype in ("float32", "float64") if is_half and minimizes_cost else ("float64",):
                result = search.measure_rewrite(self._widen_parts(wide.rewrite, chosen, dtype))
                if result:
                    extra = (WIDE_COST_FACTOR - 1) * sum(map(estimate_cost, chosen))
                    result = replace(result, cost=result.cost + extra)
                    if result.loss <= wide.loss:
                        return result
        return result

    def _widen_parts(self, rewrite: Rewrite, parts: Sequence[Term], dtype: str) -> Rewrite:
        widen = partial(widen_term, dtype=dtype, float_names=self.float_names)
        casts = {x: make_term("cast", widen(x), attribute=self.float_names[0]) for x in parts}
        term = replace_subterms(rewrite.term, casts)
        subterms = list_subterms(term)
        notes = [x if x.term in subterms else x._replace(term=widen(x.term)) for x in rewrite.notes]
        first = next((x for x in subterms if x.op == "cast"), term)
        return Rewrite(term, (*notes, Note(f"This part needs the digits of {dtype}.", first)))
