"""Figures of an audit."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from analysis.remainder.auditing import Audit
from paper_figures.drawing.colours import BLUE, GREEN, RED
from paper_figures.drawing.exhibit import Exhibit, create_panels, escape_mathtext, with_style

MAX_SCATTER_POINTS = 5000


@with_style
def plot_picks(audits: Mapping[str, Audit]) -> Exhibit:
    """T against I with both batches marked; a panel per audit, titled by its key."""
    figure, panels = create_panels(len(audits), 1.0 + 1.4 * len(audits), stacked=True)
    shown = []
    for axes, (title, audit) in zip(panels, audits.items(), strict=True):
        scores, labels = audit.scores, audit.labels
        names = [escape_mathtext(name) for name in labels[:2]]
        exact, approximate = scores.exact_pick, scores[f"{labels.prefix}_pick"]
        groups = {
            "not picked": (~exact & ~approximate, "#BBBBBB", ".", 8),
            "picked by both": (exact & approximate, GREEN, "o", 7),
            f"only by {names[1]}": (exact & ~approximate, RED, "^", 10),
            f"only by {names[0]}": (approximate & ~exact, BLUE, "s", 7),
        }
        for label, (is_member, colour, marker, size) in groups.items():
            group = scores[is_member].reset_index(names="row")
            group = group.sample(min(len(group), MAX_SCATTER_POINTS), random_state=0)
            style = {"s": size, "color": colour, "marker": marker, "linewidths": 0}
            axes.scatter(
                *(group[name] for name in labels.columns[::-1]),
                label=label,
                rasterized=True,
                **style,
            )
            shown.append(group.assign(pool=title))
        shared = round(audit.batch_overlap * audit.batch_size)
        axes.set_title(f"{title}: {shared} of {audit.batch_size} picks shared".removeprefix(": "))
        axes.set_ylabel("Taylor score T (nats)" if labels.is_default else names[0])
    panels[-1].set_xlabel("Exact score I (nats)" if labels.is_default else names[1])
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=2, markerscale=1.5)
    caption = (
        f"Each point is a sample. The picks of {labels.exact} are the rightmost points, and those "
        f"of {labels.approximation} the highest, so they agree where the points form a rising "
        f"curve. Up to {MAX_SCATTER_POINTS:,} points of each group are shown."
    )
    return Exhibit("picks", caption, figure, pd.concat(shown))


@with_style
def plot_ratio_histogram(audit: Audit) -> Exhibit:
    logs = np.log10(audit.scores.ratio[np.isfinite(audit.scores.ratio) & (audit.scores.ratio > 0)])
    span = (np.min(logs.to_numpy(), initial=0) - 0.01, np.max(logs.to_numpy(), initial=0) + 0.01)
    counts, edges = np.histogram(logs, 80, span)
    figure, (axes,) = create_panels(height=1.9)
    axes.stairs(counts, 10**edges, fill=True)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel=f"{audit.labels.ratio} (1 is exact)", ylabel="Rows")
    axes.set_xscale("log" if span[1] - span[0] > 1 else "linear")
    caption = (
        f"For nine rows in ten, {audit.labels.approximation} is {audit.ratio_p05:.3g} to "
        f"{audit.ratio_p95:.3g} "
        f"times {audit.labels.exact}."
    )
    data = pd.DataFrame({"from": 10 ** edges[:-1], "to": 10 ** edges[1:], "rows": counts})
    return Exhibit("ratios", caption, figure, data)
