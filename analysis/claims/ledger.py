"""The ledger: every claim, evaluated on each run."""

from collections.abc import Iterable
from typing import NamedTuple

from analysis.claims import (
    appendices,
    approximation,
    arithmetic,
    derivations,
    premise,
    proved_range,
    slides,
)
from analysis.claims.claim import Claim, Verdict

CLAIMS = (
    *derivations.CLAIMS,
    *appendices.CLAIMS,
    *approximation.CLAIMS,
    *proved_range.CLAIMS,
    *premise.CLAIMS,
    *arithmetic.CLAIMS,
    *slides.CLAIMS,
)
ERROR_PREFIX = "The check raised an exception"


class Entry(NamedTuple):
    """A claim, its location in the paper, and the result of its check."""

    claim: str
    source: str
    verdict: Verdict
    evidence: str

    @property
    def is_broken(self) -> bool:
        """Whether the check raised an exception."""
        return self.evidence.startswith(ERROR_PREFIX)


def verify(claims: Iterable[Claim] = CLAIMS) -> list[Entry]:
    """Judge each claim. A check that raises leaves its claim `untested`, and the rest continue.

    Parameters
    ----------
    claims
        By default, those of both papers that need no study.

    Returns
    -------
    list of Entry
        Named tuples of `claim`, `source`, `verdict` and `evidence`. A verdict is "holds",
        "conditional", "fails" or "untested".

    Examples
    --------
    >>> [entry.verdict for entry in verify(arithmetic.CLAIMS)]
    ['fails', 'holds', 'holds', 'holds']
    """
    entries = []
    for statement, source, check in claims:
        try:
            entries.append(Entry(statement, source, *check()))
        except Exception as error:  # noqa: BLE001
            entries.append(Entry(statement, source, "untested", f"{ERROR_PREFIX}: {error!r}"))
    return entries


def sort_failures_first(entries: Iterable[Entry]) -> list[Entry]:
    """Sort by verdict: fails, conditional, untested, holds."""
    order = ("fails", "conditional", "untested", "holds")
    return sorted(entries, key=lambda entry: order.index(entry.verdict))
