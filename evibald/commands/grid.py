"""`grid`: an approximation's error over a grid of α, or of any named parameters."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option
lazy import numpy as np
lazy import pandas as pd
lazy from numpy.typing import ArrayLike

from evibald.commands.options import Approximation, Exact, Order, load_pair
from evibald.terminal import print_note, show_spinner, split_commas
lazy from analysis.files.output import write_files
lazy from analysis.files.writing import convert_to_arrow, save_tables
lazy from analysis.remainder.error_maps import MAX_POINTS
lazy from analysis.remainder.grids import resolve_axes
lazy from analysis.remainder.tolerance import (
    choose_line_axis,
    concatenate_regions,
    generate_regions,
)
lazy from evibald.tables import require_table_output
lazy from paper_figures.drawing.exhibit import render_exhibits
lazy from paper_figures.remainder.grid_figures import plot_grid_exhibits, subsample_grid


def grid(
    shape: Annotated[
        str | None,
        Option(
            help="For functions of alpha: peak (the default), uniform, beta, simplex or custom."
        ),
    ] = None,
    classes: Annotated[
        str | None, Option(metavar="VALUES", help="K, for uniform and peak.")
    ] = None,
    alpha0: Annotated[str | None, Option(metavar="VALUES", help="The sum of alpha.")] = None,
    floor: Annotated[
        str | None, Option(metavar="VALUES", help="For peak: the other classes' alpha.")
    ] = None,
    axis: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=VALUES",
            help="An axis of the shape or, with no --shape, a parameter of your two functions.",
        ),
    ] = None,
    tolerance: Annotated[float, Option(help="The relative error that you can accept.")] = 0.05,
    out: Annotated[Path | None, Option(help="Write the grid here, as CSV or .parquet.")] = None,
    figures: Annotated[Path | None, Option(help="Write figures to this directory.")] = None,
    approximation: Approximation = "taylor_bald",
    exact: Exact = "bald",
    order: Order = 2,
) -> None:
    """Find where the Taylor score, or your approximation, meets a tolerance.

    VALUES is a list (2,10,100) or a range start:stop:count. A range is geometric if both ends are
    positive (1:1e6:61), and otherwise linear (-10:10:101); 0.1:0.9:9:linear is linear too.
    """
    require_table_output(out)
    texts = {"classes": classes, "alpha_0": alpha0, "floor": floor}
    for item in axis or ():
        name, _, text = item.partition("=")
        if not name.isidentifier() or texts.get(name):
            raise ValueError(f"--axis {item} needs a unique name, as in --axis a=1:100:21")
        texts[name] = text
    values = {name: _parse_values(name, text) for name, text in texts.items() if text is not None}
    pair = load_pair(approximation, exact, order)
    family, axes = resolve_axes(pair, shape, values)
    regions, subsamples, sizes = [], [], []

    def generate_tables() -> Iterator[pd.DataFrame]:
        for table, region in generate_regions(pair, family, axes, tolerance):
            regions.append(region)
            sizes.append(len(table))
            if figures:
                subsamples.append(subsample_grid(table, axes))
            yield table

    with show_spinner("Scoring the grid"):
        if out:
            save_tables(map(convert_to_arrow, generate_tables()), out)
        else:
            deque(generate_tables(), maxlen=0)
    if out:
        print_note(f"wrote {sum(sizes):,} points to {out}")
    if figures:
        table = pd.concat(subsamples, ignore_index=True)
        shape = (shape or "peak") if family else None
        exhibits = plot_grid_exhibits(shape, table, list(axes), tolerance)
        write_files(figures, render_exhibits(exhibits), "grid")
        print_note(f"wrote figures to {figures}")
    labels = pair.labels
    if not labels.is_default:
        print(
            f"The approximation is {labels.approximation}, and the exact value is {labels.exact}."
        )
    direction = "as alpha_0 grows" if family else f"along {choose_line_axis(family, axes)}"
    print(f"Where {labels.error.replace('−', '-')} <= {tolerance:g}, {direction}")
    details = ["first_met", "last_met", "met_from", "limit_error"]
    summary = concatenate_regions(regions).drop(columns=details, errors="ignore")
    print(summary.to_string(index=False, max_rows=40, float_format="{:.4g}".format))


def _parse_values(name: str, text: str) -> ArrayLike:
    try:
        if ":" not in text:
            return [float(item) for item in split_commas(text)]
        *ends, count = text.removesuffix(":linear").split(":")
        start, stop = map(float, ends)
        is_linear = text.endswith(":linear") or min(start, stop) <= 0
        if int(count) <= MAX_POINTS:
            return (np.linspace if is_linear else np.geomspace)(start, stop, int(count))
    except ValueError as error:
        raise ValueError(f"cannot read {name}={text}; write 2,10,100 or 1:1e6:61") from error
    raise ValueError(f"{name} has {count} values; the limit is {MAX_POINTS:,}")
