"""Figures of Bayesian logistic regression."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.ticker import LogLocator, MaxNLocator
from numpy.typing import NDArray

from analysis.studies import statistics
from analysis.studies.collection import Studies
from approx import logistic
from approx.logistic import laplace
from paper_figures.drawing.colours import BLUE, RED
from paper_figures.drawing.exhibit import (
    Exhibit,
    create_figure,
    create_panels,
    escape_mathtext,
    with_style,
)
from paper_figures.drawing.names import DISPLAY_NAMES, get_display_name
from paper_figures.studies.study_figures import format_seed_count, plot_learning_curves


class PlanarRun(NamedTuple):
    """A pool of two standardised features, the rows picked from it, and the model that results."""

    inputs: NDArray[np.float64]
    labels: NDArray[np.int64]
    picked: list[int]
    posterior: laplace.Posterior


@with_style
def plot_gain_over_plane(planes: Mapping[str, PlanarRun]) -> Exhibit:
    figure, panels = create_panels(len(planes), height=2.55, sharey=True)
    axis, tables = np.linspace(-4, 4, 81), []
    xs, ys = np.meshgrid(axis, axis)
    for axes, (name, (inputs, labels, picked, posterior)) in zip(
        panels, planes.items(), strict=True
    ):
        mean, variance = posterior.logit_moments(np.column_stack([xs.ravel(), ys.ravel()]))
        gain = logistic.information_gain(mean, variance)
        filled = axes.contourf(
            xs, ys, gain.reshape(xs.shape), 12, cmap="Greys", vmax=1.6 * gain.max()
        )
        axes.contour(xs, ys, mean.reshape(xs.shape), [0], colors="black", linewidths=0.9)
        for label, colour, marker in ((0, BLUE, "o"), (1, RED, "^")):
            axes.scatter(
                *inputs[labels == label].T,
                s=3,
                color=colour,
                marker=marker,
                lw=0,
                label=f"class {label}",
            )
        axes.scatter(
            *inputs[picked].T, s=16, facecolors="none", edgecolors="black", lw=0.6, label="labelled"
        )
        axes.set(title=name, xlabel="Feature 1", aspect="equal")
        figure.colorbar(
            filled,
            ax=axes,
            label="Information gain (nats)",
            location="bottom",
            ticks=MaxNLocator(3),
        )
        is_picked = np.isin(np.arange(len(labels)), picked)
        tables += [
            pd.DataFrame({"data": name, "x1": xs.ravel(), "x2": ys.ravel(), "gain": gain}),
            pd.DataFrame(inputs, columns=["x1", "x2"]).assign(
                data=name, label=labels, picked=is_picked
            ),
        ]
    panels[0].set_ylabel("Feature 2")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    caption = (
        f"After {len(picked)} labels, the gain is largest near the boundary (the line) and "
        "far from the origin, so that is where the picks go. Features are standardised."
    )
    return Exhibit("logistic_gain", caption, figure, pd.concat(tables))


@with_style
def plot_logistic_curves(studies: Studies) -> Exhibit:
    figure, tables = create_figure(0.7 + 1.2 * len(studies)), []
    grid = figure.subplots(len(studies), 2, sharex=True, squeeze=False)
    for pair, (name, study) in zip(grid, studies.items(), strict=True):
        for axes, column in zip(pair, ("accuracy", "log_loss"), strict=True):
            curves = statistics.learning_curves(study.results, column)
            plot_learning_curves(
                study.results, axes, column=column, names=DISPLAY_NAMES, legend=False
            )
            axes.set(title=escape_mathtext(name), xlabel="", xscale="log")
            axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}")
            axes.minorticks_off()
            tables.append(curves.assign(data=name, measure=column))
    for axes in grid[-1]:
        axes.set_xlabel("Labelled samples")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    best = {
        name: statistics.pivot_by_seed(study.results).mean().idxmax()
        for name, study in studies.items()
    }
    summary = ", ".join(
        f"{get_display_name(strategy)} on {name}" for name, strategy in best.items()
    )
    caption = (
        f"The highest mean accuracy over the curve goes to {summary}. Bands are 95% intervals over "
        f"{format_seed_count(study.results)}."
    )
    return Exhibit("logistic_curves", caption, figure, pd.concat(tables))
