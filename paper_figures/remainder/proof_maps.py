"""The boxes of a proof: where a bound is proved, where it is refuted, and what is left open."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from approx.backends.validation import Floats
from approx.proofs.branch_and_bound import State
from paper_figures.drawing.colours import RED, SKY
from paper_figures.drawing.exhibit import Exhibit, create_panels, escape_mathtext, with_style
lazy from approx.proofs.prover import Partition
lazy from approx.testing import Proof

COLOURS = {"proved": SKY, "open": "#666666", "refuted": RED}
"""In drawing order, so that a projection shows the worst state."""
STATE_NAMES = {
    State.OPEN: "open",
    State.STALLED: "open",
    State.PROVED: "proved",
    State.REFUTED: "refuted",
}
MIN_VISIBLE_WIDTH, MIN_OUTLINED_WIDTH = 1e-3, 4e-3
"""As fractions of an axis."""


@with_style
def plot_boxes(proof: Proof, partition: Partition) -> Exhibit:
    """In one dimension a box's height bounds its error. Above two, boxes are projected."""
    domain, boxes = partition.domain, partition.boxes
    states = np.array([STATE_NAMES[state] for state in State])[boxes.states]
    columns, labels = _choose_columns(partition)
    low, high = boxes.low[:, columns], boxes.high[:, columns]
    widths = domain.measure_widths(boxes.low, boxes.high)[:, columns].min(1)
    figure, (axes,) = create_panels(height=2.3 if domain.dimension == 1 else 3.1)
    for name, column, label in zip("xy", columns, labels, strict=False):
        _configure_axis(axes, name, partition, column, label)
    if domain.dimension == 1:
        is_bounded = np.isfinite(boxes.max_errors)
        y_max = min(boxes.max_errors[is_bounded].max(initial=0), 4 * proof.error_bounds[0]) or 1.0
        # A strip below 0 shows the state of a box whose error is too small to see.
        y_min = -y_max / 25
        low = np.c_[low, np.full(boxes.size, y_min)]
        high = np.c_[high, boxes.max_errors.clip(0, 1.1 * y_max)]
        axes.set(ylim=(y_min, 1.1 * y_max), ylabel=f"Bound on the {proof.measure} error")
    for state, colour in COLOURS.items():
        if (has_state := states == state).any():
            label = f"{state} ({has_state.sum():,})"
            _draw_rectangles(
                axes, low[has_state], high[has_state], widths[has_state], colour, label
            )
            if state != "proved":
                centers = (low / 2 + high / 2)[has_state & (widths < MIN_VISIBLE_WIDTH)]
                axes.scatter(*centers.T, s=2, color=colour, linewidths=0, zorder=2, clip_on=False)
    if (point := _locate_counterexample(proof, partition, columns)) is not None:
        axes.scatter(
            *point,
            marker="X",
            s=30,
            color="black",
            edgecolors="white",
            label="counterexample",
            zorder=3,
            clip_on=False,
        )
    figure.legend(loc="outside upper center", ncols=2)
    ends = {
        f"{name} {end}": values[:, index]
        for index, name in enumerate(domain.names)
        for end, values in (("low", boxes.low), ("high", boxes.high))
    }
    data = pd.DataFrame({**ends, "state": states, "max_error": boxes.max_errors})
    name = "boxes" + f"_{partition.class_count}_classes" * (partition.class_count > 1)
    return Exhibit(name, _format_caption(partition), figure, data)


def _choose_columns(partition: Partition) -> tuple[list[int], list[str]]:
    names = partition.domain.names
    if ordered := partition.sorted_columns:
        name = names[ordered[0]].removesuffix("[0]")
        return [ordered[0], ordered[-1]], [f"Smallest {name}", f"Largest {name}"]
    return list(range(len(names)))[:2], names[:2]


def _configure_axis(axes: Axes, name: str, partition: Partition, column: int, label: str) -> None:
    domain = partition.domain
    low, high, scale = domain.low[column], domain.high[column], domain.scales[column]
    kind = "log" if scale < low else "symlog" if scale < max(-low, high) else "linear"
    axes.set(**{f"{name}scale": kind, f"{name}label": escape_mathtext(label)})
    if low < high:
        axes.set(**{f"{name}lim": (low, high)})


def _draw_rectangles(
    axes: Axes, low: Floats, high: Floats, widths: Floats, colour: str, label: str
) -> None:
    corners = np.stack([low, np.c_[high[:, 0], low[:, 1]], high, np.c_[low[:, 0], high[:, 1]]], 1)
    edges = np.where(widths < MIN_OUTLINED_WIDTH, colour, "white").tolist()
    rectangles = PolyCollection(
        list(corners),
        facecolors=colour,
        edgecolors=edges,
        linewidths=0.2,
        label=label,
        rasterized=True,
    )
    axes.add_collection(rectangles, autolim=False)


def _locate_counterexample(
    proof: Proof, partition: Partition, columns: list[int]
) -> list[float] | None:
    """Its coordinates in the figure, if it has this partition's number of classes."""
    if (case := proof.counterexample) is None:
        return None
    point = np.hstack(list(case.inputs.values()))
    if partition.is_reduced:
        return [point.max(), point.sum()] if len(point) == partition.class_count else None
    if len(point) != partition.domain.dimension:
        return None
    if ordered := list(partition.sorted_columns):
        point[ordered] = np.sort(point[ordered])
    return [*point[columns], case.error if np.isfinite(case.error) else 0][:2]


def _format_caption(partition: Partition) -> str:
    count = partition.class_count
    subject = "The bound" if count == 1 else f"For K = {count:,}, the bound"
    region = "all" if partition.is_proved else "the blue part"
    sentences = [f"{subject} is proved on {region} of the domain."]
    if partition.is_reduced:
        sentences.append(
            "Both formulas are sums over the classes, so boxes need only one class and the total. "
            "A total is proved, for every row that has it, once all its boxes are."
        )
    elif partition.domain.dimension > 2:
        sentences.append("Boxes are projected on two variables, with the worst state on top.")
    if partition.sorted_columns:
        sentences.append("The formulas are symmetric in the classes, so sorted rows are enough.")
    if not (partition.is_proved or partition.is_reduced):
        sentences.append("It is false at every point of a refuted box. An open box is undecided.")
    return " ".join(sentences)
