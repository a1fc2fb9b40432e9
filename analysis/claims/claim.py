"""A claim, and the functions that turn a computation into a verdict."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import sympy

type Verdict = Literal["holds", "conditional", "fails", "untested"]
type Pairs = Iterable[tuple[sympy.Expr, sympy.Expr]]


class Finding(NamedTuple):
    verdict: Verdict
    evidence: str


class Claim(NamedTuple):
    """`statement` is paraphrased, and `source` is its location in the paper."""

    statement: str
    source: str
    check: Callable[[], Finding]


class ClaimList(list[Claim]):
    """A module's claims, in the order of their checks."""

    def register[Check: Callable[[], Finding]](
        self, statement: str, source: str
    ) -> Callable[[Check], Check]:
        def append_claim(check: Check) -> Check:
            self.append(Claim(statement, source, check))
            return check

        return append_claim


def judge_claim(is_true: object, measured: str, **interpretations: str) -> Finding:
    return judge_cases(is_true, is_true, measured, **interpretations)


def judge_cases(
    in_general: object, in_special_case: object, measured: str, **interpretations: str
) -> Finding:
    """Conditional if the claim is false in general, but true under a condition.

    `measured` only reports figures. A sentence that interprets them is passed under the name of
    the verdict that it fits, and begins the evidence only if that is the verdict.
    """
    verdict: Verdict = "fails" if not in_special_case else "holds" if in_general else "conditional"
    return Finding(verdict, f"{interpretations.get(verdict, '')} {measured}".lstrip())


def check_identities(pairs: Pairs, subject: str) -> Finding:
    """Return `holds` if SymPy reduces every difference to 0, or else the residual."""
    for left, right in pairs:
        residual = sympy.cancel(sympy.together(left - right))
        if residual != 0:
            residual = sympy.simplify(sympy.expand_log(sympy.expand(residual), force=True))
        if residual != 0:
            return Finding("fails", f"The two sides differ by {residual}.")
    return Finding("holds", f"SymPy confirms {subject}.")
