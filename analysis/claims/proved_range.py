"""The README's range for T/I, proved on each run at every point of a domain."""

from analysis.claims.claim import ClaimList, Finding, Verdict
from approx import textbook
from approx.backends.containers import Reals
lazy from approx.testing import Alpha, prove_bound

CLASS_COUNTS, MAX_ALPHA = (2, 10, 100), 1e6
CENTER, RTOL = 1.025, 0.1609
"""T within this relative tolerance of `CENTER`·I is 0.86008 to 1.18992 times I."""
TIMEOUT = 600.0
VERDICTS: dict[str, Verdict] = {"proved": "holds", "refuted": "fails", "undecided": "untested"}
CLAIMS = ClaimList()


@CLAIMS.register(
    "T is 0.86 to 1.19 times I, for K = 2, 10 and 100 and every αₖ from 1 to 1e6.",
    "evibald's README",
)
def prove_taylor_range() -> Finding:
    def scaled_bald(alpha: Reals) -> Reals:
        return CENTER * textbook.bald(alpha)

    proof = prove_bound(
        "taylor_bald",
        scaled_bald,
        inputs=Alpha(1, MAX_ALPHA),
        classes=CLASS_COUNTS,
        rtol=RTOL,
        timeout=TIMEOUT,
    )
    evidence = f"Taylor models on {proof.box_count:,} boxes, with scaled_bald = {CENTER}·I."
    return Finding(VERDICTS[proof.status], " ".join([evidence, *proof.findings]))
