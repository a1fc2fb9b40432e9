"""The paper's premise, that a Dirichlet can replace an ensemble's or dropout's draws."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import approx
from analysis.remainder.auditing import MIN_OVERLAP, Audit, audit_scores
from analysis.remainder.pairs import Comparison, PairLabels
from approx.backends.validation import Floats
from approx.draws.fitting import compute_log_probabilities

SURROGATES = {
    "dirichlet": "the fitted Dirichlet's BALD",
    "taylor": "its Taylor score",
    "variance": "the variance term",
}
TABLE_COLUMNS = (
    "ratio_p05", "ratio_median", "ratio_p95", "kendall_tau", "batch_overlap",
    "information_lost_share",
)  # fmt: skip
BLOCK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class DrawsAudit:
    """An `Audit` of each surrogate against the BALD of the draws themselves.

    Attributes
    ----------
    dirichlet, taylor
        The exact and the Taylor score of the Dirichlet that is fitted to each sample's draws.
    variance
        Σ Var(pₖ)/(2 E pₖ): the Taylor expansion on the draws' own variances, with no Dirichlet.
    """

    dirichlet: Audit
    taylor: Audit
    variance: Audit

    @property
    def advice(self) -> str:
        """One sentence on the surrogate whose picks lose the least information."""
        name, best = min(vars(self).items(), key=lambda item: item[1].information_lost)
        summary = (
            f"{SURROGATES[name]}, which shares {best.batch_overlap:.0%} of the picks and loses "
            f"{best.information_lost_share:.1%} of their information"
        )
        if best.batch_overlap < MIN_OVERLAP:
            return f"Score the draws themselves: the best surrogate is {summary}."
        return f"The best surrogate is {summary}."

    def table(self) -> pd.DataFrame:
        """Return the main statistics, with a row for each surrogate."""
        rows = {
            name: [getattr(audit, x) for x in TABLE_COLUMNS] for name, audit in vars(self).items()
        }
        return pd.DataFrame(rows, TABLE_COLUMNS).T

    def to_dict(self) -> dict[str, Any]:
        """Return each surrogate's audit and the advice, as JSON types."""
        audits = {name: audit.to_dict() for name, audit in vars(self).items()}
        return audits | {"advice": self.advice}

    def __str__(self) -> str:
        return f"{self.table().round(3).to_string()}\n\n{self.advice}"


def load_draws(path: str | Path) -> NDArray[np.floating]:
    """Memory-map an `.npy` file of shape (draws, samples, classes)."""
    try:
        draws = np.lib.format.open_memmap(path, "r")  # type: ignore[no-untyped-call, unused-ignore]
    except ValueError as error:
        raise ValueError(f"draws must be an .npy file of numbers ({error})") from error
    if draws.ndim != 3:
        raise ValueError(f"draws must have the shape (draws, samples, classes); got {draws.shape}")
    return draws


def audit_draws(
    draws: NDArray[np.floating], batch_size: int, seed: int, is_logits: bool, method: str
) -> DrawsAudit:
    """For an array of the shape (draws, samples, classes)."""
    blocks = np.array_split(draws, min(draws.size // BLOCK_ELEMENTS + 1, draws.shape[1]), 1)
    exact, *surrogates = np.hstack([_compute_scores(block, is_logits, method) for block in blocks])
    audits = []
    for name, values in zip(SURROGATES.values(), surrogates, strict=True):
        comparison, labels = (
            Comparison(exact, values),
            PairLabels.from_names(name, "the draws' BALD"),
        )
        audits.append(audit_scores(comparison, labels, draws.shape[2], batch_size, seed=seed))
    return DrawsAudit(*audits)


def _compute_scores(draws: NDArray[np.floating], is_logits: bool, method: str) -> Floats:
    p = np.exp(logs := compute_log_probabilities(draws, is_logits))
    alpha = approx.draws.fit_dirichlet(logs, logits=True, method=method)
    # Draws that agree have an infinite α and no score; draws of only 0 and 1 have α₀ → 0.
    has_spread, means = np.isfinite(alpha).all(1), p.mean(0)
    fitted = approx.decompose(
        np.where(has_spread[:, None] & alpha.any(1, keepdims=True), alpha, means * 1e-100)
    )
    variance = ((p - p[0]).var(0) / (2 * means.clip(1e-300))).sum(1)
    return np.stack(
        [approx.draws.bald(p), fitted.bald * has_spread, fitted.taylor_bald * has_spread, variance]
    )
