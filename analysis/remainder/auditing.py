"""Whether an approximation picks the same samples as the exact score."""

import math
import operator
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pandas as pd
import scipy

from analysis.remainder.pairs import Comparison, PairLabels, compute_ratio
from analysis.remainder.ranking import select_top_batch
from approx.backends.containers import Reals

WORST_ROW_COUNT = 5
MIN_OVERLAP, MAX_LOSS_SHARE = 0.9, 0.01
"""The advice allows the approximation from this overlap on, and up to this share of lost I."""


@dataclass(frozen=True)
class Audit:
    """How an approximation T, by default the Taylor score, and the exact I compare on one pool.

    Attributes
    ----------
    ratio_min, ratio_p05, ratio_median, ratio_p95, ratio_max
        The spread of T/I.
    kendall_tau
        Kendall's τ-b between T and I; NaN if either is constant.
    batch_overlap
        The share of the top `batch_size` that both pick, from 0 to 1.
    information_lost, information_lost_share
        The sum of I over its own picks less that over T's picks, in nats and as a share.
    approximation_ties, exact_ties
        Rows that tie for the last rank in the batch, or 0 if there is no tie. The first is also
        `taylor_ties`.
    worst_rows
        The rows on which T is furthest from I, relatively.
    scores
        `bald`, `taylor_bald`, `ratio`, `exact_pick` and `taylor_pick` for every row. For another
        pair they are `exact`, `approximation`, `ratio`, `exact_pick` and `approximation_pick`, and
        the ratio is NaN where a formula is unreliable.
    """

    rows: int
    classes: int
    batch_size: int
    ratio_min: float
    ratio_p05: float
    ratio_median: float
    ratio_p95: float
    ratio_max: float
    kendall_tau: float
    batch_overlap: float
    information_lost: float
    information_lost_share: float
    approximation_ties: int
    exact_ties: int
    worst_rows: pd.DataFrame = field(repr=False, compare=False)
    scores: pd.DataFrame = field(repr=False, compare=False)

    @property
    def taylor_ties(self) -> int:
        """`approximation_ties`, under its name for the Taylor score."""
        return self.approximation_ties

    @property
    def labels(self) -> PairLabels:
        """The names of the approximation and of the exact quantity."""
        return PairLabels.from_table(self.scores)

    @property
    def advice(self) -> str:
        """One sentence that follows from the figures."""
        size, (approximation, exact, *_) = self.batch_size, self.labels
        shared = f"{round(self.batch_overlap * size)} of the top {size}"
        lost = f"{self.information_lost_share:.1%} of the batch's exact information"
        if unreliable := self.scores.ratio.isna().sum():
            return (
                f"Fix the formulas first: on {unreliable:,} rows one has lost precision, and "
                "cannot be traced to find its true value."
            )
        if size == self.rows:
            return f"The batch takes all {size} rows, so audit a smaller one to compare the picks."
        if self.exact_ties > size:
            return (
                f"Rely on neither score: {self.exact_ties:,} rows tie at the cut even on the exact "
                "one, so chance decides; check the model for collapsed or rounded evidence."
            )
        if self.information_lost_share > MAX_LOSS_SHARE:
            return f"Use {exact}: {approximation} picks {shared} and loses {lost}."
        if self.approximation_ties > size:
            return (
                f"Use {exact}: {self.approximation_ties:,} rows tie at {approximation}'s cut, "
                "so chance decides its picks."
            )
        if self.batch_overlap < MIN_OVERLAP:
            return (
                f"{approximation.replace('the ', 'The ', 1)} picks other samples ({shared} "
                "are shared) but loses only "
                f"{lost}, so use {exact} if it matters which are picked."
            )
        return f"You may use {approximation} to pick here: it picks {shared} and loses {lost}."

    def figures(self) -> dict[str, float | None]:
        """The scalar statistics, with None where one is undefined or infinite."""
        values = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        return {
            name.replace("approximation", self.labels.prefix): _replace_non_finite(value)
            for name, value in values.items()
        }

    def to_dict(self) -> dict[str, Any]:
        """Everything but the per-row scores, ready for strict JSON."""
        worst = [
            {name: _replace_non_finite(value) for name, value in row.items()}
            for row in self.worst_rows.to_dict("records")
        ]
        return {**self.figures(), "worst_rows": worst, "advice": self.advice}

    def summary(self) -> dict[str, str]:
        """The figures as text, by heading."""
        tau = "undefined" if math.isnan(self.kendall_tau) else f"{self.kendall_tau:.4f}"
        labels = self.labels
        pair = (
            {} if labels.is_default else {"Pair": f"{labels.approximation} against {labels.exact}"}
        )
        return pair | {
            "Pool": f"{self.rows:,} rows, {self.classes:,} classes",
            labels.ratio if labels.is_default else "Ratio": (
                f"median {self.ratio_median:.4g}; 90% within {self.ratio_p05:.4g} to "
                f"{self.ratio_p95:.4g}; all within {self.ratio_min:.4g} to {self.ratio_max:.4g}"
            ),
            "Rank agreement": f"Kendall's tau {tau}",
            "Picked by both": f"{self.batch_overlap:.0%} of the top {self.batch_size:,}",
            "Information lost": (
                f"{self.information_lost:.4g} nats ({self.information_lost_share:.2%})"
            ),
            "Ties at the cut": (
                f"{self.approximation_ties:,} for {labels.symbols[0]}, {self.exact_ties:,} for "
                f"{labels.symbols[1]}"
            ),
        }

    def __str__(self) -> str:
        lines = [f"{heading:<18}{text}" for heading, text in self.summary().items()]
        worst = self.worst_rows.to_string(index=False)
        return "\n".join([*lines, "", "Worst rows", worst, "", self.advice])


def audit_scores(
    comparison: Comparison,
    labels: PairLabels,
    classes: int,
    batch_size: int,
    *,
    seed: int = 0,
    ids: pd.DataFrame | None = None,
) -> Audit:
    """`audit` for scores that are already computed; `ids` has columns that name each row."""
    if operator.index(batch_size) < 1:
        raise ValueError(f"batch_size must be at least 1; got {batch_size}")
    exact, approximate, reliable = comparison
    if not reliable.any():
        raise ValueError(
            f"`approximation` or `exact` loses precision or is undefined on all {len(exact):,} "
            "rows; expected at least one reliable row"
        )
    # This needs the most memory, so it runs before the other arrays are allocated.
    kendall_tau, size = _compute_kendall_tau(exact, approximate), min(int(batch_size), len(exact))
    tie_breaks = np.random.default_rng(seed).random(len(exact))
    exact_batch, approximate_batch = (
        select_top_batch(exact, size, tie_breaks),
        select_top_batch(approximate, size, tie_breaks),
    )
    best = math.fsum(exact[exact_batch.rows])
    lost = best - math.fsum(exact[approximate_batch.rows])
    ratio = compute_ratio(comparison)
    low, p05, p95, high = np.nanquantile(ratio, [0, 0.05, 0.95, 1], method="nearest").tolist()

    scores = pd.DataFrame(
        {labels.columns[1]: exact, labels.columns[0]: approximate, "ratio": ratio}, copy=False
    )
    scores.attrs["labels"] = tuple(labels)
    errors = np.where(reliable, ratio, 1)
    np.abs(np.subtract(errors, 1, out=errors), out=errors)
    errors[~reliable] = -1
    worst = select_top_batch(errors, min(WORST_ROW_COUNT, len(ratio)), tie_breaks).rows
    del errors, tie_breaks
    id_columns = [] if ids is None else [ids.iloc[worst].reset_index(drop=True)]
    worst_rows = pd.concat([*id_columns, scores.iloc[worst].reset_index(names="row")], axis=1)
    for name, batch in (("exact_pick", exact_batch), (f"{labels.prefix}_pick", approximate_batch)):
        is_picked = np.zeros(len(exact), bool)
        is_picked[batch.rows] = True
        scores[name] = is_picked

    return Audit(
        rows=len(exact),
        classes=classes,
        batch_size=size,
        ratio_min=low,
        ratio_p05=p05,
        ratio_median=float(np.nanmedian(ratio)),
        ratio_p95=p95,
        ratio_max=high,
        kendall_tau=kendall_tau,
        batch_overlap=len(np.intersect1d(exact_batch.rows, approximate_batch.rows)) / size,
        information_lost=lost,
        information_lost_share=lost / abs(best) if best else 0.0,
        approximation_ties=approximate_batch.ties,
        exact_ties=exact_batch.ties,
        worst_rows=worst_rows,
        scores=scores,
    )


def _compute_kendall_tau(exact: Reals, approximate: Reals) -> float:
    return (
        float(scipy.stats.kendalltau(exact, approximate).statistic) if len(exact) > 1 else math.nan
    )


def _replace_non_finite[Value](value: Value) -> Value | None:
    return None if isinstance(value, float) and not math.isfinite(value) else value
