"""Where the two approximations for a Gaussian logit hold."""

import numpy as np
import pandas as pd

from analysis.remainder.error_maps import map_error
from paper_figures.drawing.exhibit import Exhibit, create_panels, with_style
from paper_figures.remainder.remainder_maps import draw_error_map, draw_legend

TOLERANCES = (0.01, 0.1)
PAIRS = {
    "Moderated sigmoid against E[σ(z)]": ("logistic.moderated", "logistic.predictive"),
    "Information gain against exact BALD": ("logistic.information_gain", "logistic.bald"),
}


@with_style
def plot_logit_maps() -> Exhibit:
    means, variances = np.linspace(-10, 10, 101), np.geomspace(0.01, 100, 81)
    tables = {
        title: map_error(*pair, mean=means, variance=variances) for title, pair in PAIRS.items()
    }
    figure, panels = create_panels(len(tables), height=3.9, stacked=True, sharex=True)
    for axes, (title, table) in zip(panels, tables.items(), strict=True):
        mesh = draw_error_map(axes, table, "mean", "variance", TOLERANCES)
        axes.set(title=title, xlabel="", ylabel="Variance of the logit z")
    panels[-1].set_xlabel("Mean of the logit z")
    data = pd.concat(table.assign(pair=title) for title, table in tables.items())
    draw_legend(figure, mesh, panels, data, TOLERANCES, "Relative error")
    moderated, gain = (
        [f"{(table.relative_error <= tolerance).mean():.0%}" for tolerance in TOLERANCES]
        for table in tables.values()
    )
    probabilities, gains = tables.values()
    ratio = gains.approximation / gains.exact
    caption = (
        f"The moderated sigmoid is within 1% at {moderated[0]} of the points shown, and within "
        f"10% at {moderated[1]}. It fails where the probability is small, and its absolute error "
        f"is at most {probabilities.remainder.abs().max():.2g}. The information gain is within 1% "
        f"at {gain[0]}, and within 10% at {gain[1]}. It needs a small variance, and is "
        f"{ratio.min():.2g} to {ratio.max():.2g} times the exact value."
    )
    return Exhibit("logit_maps", caption, figure, data)
