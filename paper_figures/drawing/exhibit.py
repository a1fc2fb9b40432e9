"""A figure with its caption and data, and the shared matplotlib style."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure, SubFigure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogFormatter
from numpy.typing import ArrayLike, NDArray

from analysis.files.output import write_files
from analysis.files.writing import encode_csv
from paper_figures.drawing.colours import PALETTE

COLUMN_WIDTH = 3.4
"""Inches: one column of a two-column paper. Every figure is drawn for this width."""
MIN_LOG_AXIS_RATIO = 100
"""An axis that spans less may have only one power of ten, and needs its minor ticks."""
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
STYLE: Any = {
    "font.size": 7.5,
    "axes.titlesize": 7.5,
    "axes.titlepad": 4,
    "axes.labelpad": 3,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=PALETTE),
    # A fixed title position avoids measuring every tick label.
    "axes.titley": 1.0,
    **{f"{axis}tick.labelsize": 7 for axis in "xy"},
    **{f"{axis}tick.major.size": 2.5 for axis in "xy"},
    **{f"{axis}tick.major.width": 0.6 for axis in "xy"},
    **{f"{axis}tick.major.pad": 2 for axis in "xy"},
    "legend.frameon": False,
    "legend.fontsize": 7,
    "legend.borderpad": 0.1,
    "legend.labelspacing": 0.3,
    "legend.columnspacing": 1.0,
    "legend.handlelength": 1.6,
    "legend.handletextpad": 0.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "lines.markeredgewidth": 0.8,
    "figure.labelsize": "medium",
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "figure.dpi": 300,
    "savefig.dpi": "figure",
    "pdf.fonttype": 42,
    "text.usetex": False,
    "text.parse_math": True,
}
with_style = mpl.rc_context(STYLE)
"""A decorator that applies `STYLE` without changing the user's matplotlib settings."""


def escape_mathtext(text: object) -> str:
    """Escape a user's text, so that matplotlib does not parse it as mathtext."""
    return str(text).replace("$", r"\$")


def format_percent(fraction: float) -> str:
    """Format to three digits. Rounding first keeps 1230% from getting an exponent."""
    rounded = float(f"{100 * fraction:.3g}")
    return f"{rounded:g}%"


def format_power_of_ten(exponent: int) -> str:
    return "10" + str(exponent).translate(SUPERSCRIPTS)


def subsample_evenly(values: ArrayLike, count: int) -> NDArray[Any]:
    """Return up to `count` distinct values, evenly spaced in rank from minimum to maximum."""
    distinct = np.unique(values)
    return np.unique(distinct[np.linspace(0, len(distinct) - 1, count).round().astype(int)])


def create_figure(height: float) -> Figure:
    return Figure(figsize=(COLUMN_WIDTH, height), layout="constrained")


def create_subfigures(heights: Sequence[float]) -> tuple[Figure, list[SubFigure]]:
    """Create a figure of stacked parts, each with its own margins."""
    figure = create_figure(sum(heights))
    grid = figure.add_gridspec(len(heights), height_ratios=heights)
    return figure, [figure.add_subfigure(grid[index]) for index in range(len(heights))]


def create_panels(
    count: int = 1, height: float = 2.4, *, stacked: bool = False, **options: Any
) -> tuple[Figure, NDArray[np.object_]]:
    """Create a figure with `count` axes, side by side or `stacked`."""
    figure = create_figure(height)
    shape = (count, 1) if stacked else (1, count)
    return figure, figure.subplots(*shape, squeeze=False, **options).ravel()


@dataclass(frozen=True)
class Exhibit:
    """The caption states the figure's one point."""

    name: str
    caption: str
    figure: Figure
    data: pd.DataFrame

    @cached_property
    def png(self) -> bytes:
        return self._render_figure("png")

    @cached_property
    def _pdf(self) -> bytes:
        return self._render_figure("pdf")

    @cached_property
    def _csv(self) -> bytes:
        return encode_csv(self.data)

    @property
    def png_url(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()

    def render_files(self) -> dict[str, bytes]:
        """Render the figure as PNG and PDF, and its data as CSV. Each is rendered only once."""
        contents = {"png": self.png, "pdf": self._pdf, "csv": self._csv}
        return {f"{self.name}.{suffix}": content for suffix, content in contents.items()}

    def save(self, directory: str | Path) -> None:
        """Write the PNG, the PDF and the CSV to `directory`, each named after the exhibit."""
        write_files(Path(directory), self.render_files(), group=f"exhibit {self.name}")

    @with_style
    def _render_figure(self, file_format: str) -> bytes:
        # With a layout engine, each savefig would solve the layout again and draw twice.
        if engine := self.figure.get_layout_engine():
            _simplify_log_axes(self.figure)
            engine.execute(self.figure)
            self.figure.set_layout_engine(None)
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format=file_format)
        return buffer.getvalue()


def _simplify_log_axes(figure: Figure) -> None:
    """Drop minor ticks and mathtext labels, which cost more to draw than the data does."""
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        low, high = sorted(axis.get_view_interval())
        if axis.get_scale() == "log" and high > MIN_LOG_AXIS_RATIO * low:
            axis.minorticks_off()
            if isinstance(axis.get_major_formatter(), LogFormatter):
                axis.set_major_formatter(lambda x, _: format_power_of_ten(round(math.log10(x))))


def render_exhibits(exhibits: Iterable[Exhibit]) -> dict[str, bytes]:
    return {
        name: content for exhibit in exhibits for name, content in exhibit.render_files().items()
    }
