"""An approximation's error over grids: of α, built by a shape, or of any named parameters."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

import approx
from analysis.remainder.error_maps import (
    Axes,
    build_mesh,
    compute_error_map,
    parse_axes,
    tabulate_errors,
)
from analysis.remainder.pairs import Comparison, Formula, Pair, compute_ratio
from analysis.remainder.shapes import SHAPES, Shape
from approx.backends.threads import CORES, map_in_threads
from approx.backends.validation import Floats

MAX_CLASSES, MAX_ELEMENTS = 100_000, 10**11
BLOCK_ELEMENTS, CHUNK_POINT_COUNT = 1 << 19, 1 << 19

type ShapeArgument = str | Callable[..., ArrayLike] | None


class Segment(NamedTuple):
    """Consecutive points with one K."""

    start: int
    stop: int
    classes: int


def grid(
    shape: ShapeArgument = None,
    *,
    approximation: Formula = "taylor_bald",
    exact: Formula = "bald",
    order: int = 2,
    **axes: ArrayLike,
) -> pd.DataFrame:
    """Score every combination of the axes; one row for each that exists.

    Parameters
    ----------
    shape
        `uniform` (axes `classes`, `alpha_0`), `peak` (`classes`, `floor`, `alpha_0`), `beta`
        (`a`, `b`), `simplex` (`p1`, `p2`, `alpha_0`) or `custom` (any axes, each one class's α).
        Or a function from one array per axis to α of shape (points, K). The default is `peak`.
        With no shape and with axes that `peak` lacks, the result is that of `map_error`.
    approximation, exact
        Each a function of α, whose true value is used, or the name of one of ours.
    order
        The last order that the Taylor score keeps.
    **axes
        The values of each axis. A built-in shape has defaults.

    Returns
    -------
    DataFrame
        The axes, `classes`, `alpha_0`, the five scores, `ratio` (T/I) and `relative_error`.
        Another pair has `exact`, `approximation`, `reliable` and `remainder` for the five scores.

    Examples
    --------
    >>> grid("peak", classes=10, floor=[0.01, 1], alpha_0=1e6)[["floor", "ratio"]].round(2)
       floor  ratio
    0   0.01  12.36
    1   1.00   1.18
    """
    pair = Pair.from_formulas(approximation, exact, order)
    return compute_grid(pair, *resolve_axes(pair, shape, axes))


def resolve_axes(
    pair: Pair, shape: ShapeArgument, axes: Mapping[str, ArrayLike]
) -> tuple[Shape | None, Axes]:
    """The shape is None if the axes are the parameters of the pair's functions."""
    if shape is None:
        if not pair.labels.is_default and axes.keys() - SHAPES["peak"].axes.keys():
            return None, parse_axes(axes)
        shape = "peak"
    if not callable(shape) and shape not in SHAPES:
        raise ValueError(f"unknown shape {shape!r}; choose from {', '.join(SHAPES)}")
    family = Shape(shape, {}) if callable(shape) else SHAPES[shape]
    if family.axes and (unknown := axes.keys() - family.axes.keys()):
        raise ValueError(
            f"{shape} has no axis {min(unknown)}; it has {', '.join(family.axes)}. For functions "
            "of other parameters, pass `approximation` and `exact`, and no `shape`"
        )
    if shape == "custom" and len(axes) < 2:
        raise ValueError(f"custom needs an axis for each of at least two classes; got {len(axes)}")
    values = parse_axes({**family.axes, **axes})
    if "classes" in values:
        if not np.isin(values["classes"], np.arange(2, MAX_CLASSES + 1)).all():
            raise ValueError(
                f"classes must be whole numbers from 2 to {MAX_CLASSES:,}; got {values['classes']}"
            )
        values["classes"] = values["classes"].astype(int)
    return family, values


def compute_grid(pair: Pair, shape: Shape | None, axes: Axes) -> pd.DataFrame:
    """As `grid`, for the result of `resolve_axes`."""
    if shape is None:
        return compute_error_map(pair, axes)
    points = _build_points(shape, axes)
    _require_valid_size(segments := _find_segments(shape, points))
    is_default = pair.labels.is_default
    names = (approx.Decomposition if is_default else Comparison)._fields
    results = np.empty((2 + len(names), segments[-1].stop))

    def score_block(block: slice) -> None:
        alpha = _build_alpha(shape, points, block)
        try:
            results[2:, block] = (
                approx.decompose(alpha, workers=1) if is_default else pair.compare(alpha)
            )
        except approx.InvalidAlphaError as error:
            point = ", ".join(f"{name} = {x[block][error.row]:g}" for name, x in points.items())
            raise ValueError(f"at {point}: {error.problem}") from error
        results[0, block] = alpha.shape[1]
        if "alpha_0" not in points:
            results[1, block] = alpha.sum(axis=1)

    # The threads are here, and not in the kernel, so that they also build α in parallel.
    # A user's function may not be thread-safe.
    map_in_threads(score_block, _split_blocks(segments), CORES if is_default else 1)

    columns = points | {"classes": results[0].astype(int), "alpha_0": results[1]} | points
    if is_default:
        table = pd.DataFrame(columns | dict(zip(names, results[2:], strict=True)), copy=False)
        return table.assign(
            ratio=table.taylor_bald / table.bald, relative_error=table.remainder.abs() / table.bald
        )
    comparison = Comparison(results[2], results[3], is_reliable := results[4].astype(bool))
    table = tabulate_errors(columns, comparison, pair.labels)
    table.insert(len(table.columns) - 2, "reliable", is_reliable)
    table.insert(len(table.columns) - 1, "ratio", compute_ratio(comparison))
    return table


def split_grid(shape: Shape | None, axes: Axes, unsplit_axis: str) -> list[Axes]:
    """The axes of small, non-empty grids that make up this one, in its order."""

    def bisect_axes(chunk: Axes) -> Iterator[Axes]:
        names = [x for x in _sort_axes(chunk) if x != unsplit_axis and len(chunk[x]) > 1]
        if not names or math.prod(map(len, chunk.values())) <= CHUNK_POINT_COUNT:
            yield chunk
            return
        for half in np.array_split(chunk[names[0]], 2):
            yield from bisect_axes(chunk | {names[0]: half})

    chunks = list(bisect_axes(axes))
    if shape is None:
        return chunks
    segments = [_find_segments(shape, _build_points(shape, chunk)) for chunk in chunks]
    _require_valid_size(list(itertools.chain(*segments)))
    return list(itertools.compress(chunks, segments))


def _sort_axes(axes: Axes) -> Axes:
    """`classes` goes first, so that points with one K are consecutive."""
    return dict(sorted(axes.items(), key=lambda item: item[0] != "classes"))


def _build_points(shape: Shape, axes: Axes) -> Axes:
    mesh = build_mesh(_sort_axes(axes))
    exists = np.broadcast_to(shape.exists(mesh), next(iter(mesh.values())).shape)
    return {name: values[exists] for name, values in mesh.items()}


def _build_alpha(shape: Shape, points: Axes, block: slice) -> Floats:
    arguments: dict[str, Any] = {name: values[block] for name, values in points.items()}
    if "classes" in arguments:
        arguments["classes"] = int(arguments["classes"][0])
    alpha = np.asarray(shape.build_alpha(**arguments), np.float64)
    if alpha.ndim != 2 or len(alpha) != block.stop - block.start:
        raise ValueError(
            f"shape must give one row of alpha per point; got an array of shape {alpha.shape} "
            f"for {block.stop - block.start} points"
        )
    return alpha


def _find_segments(shape: Shape, points: Axes) -> list[Segment]:
    count = len(next(iter(points.values())))
    changes = (np.flatnonzero(np.diff(points.get("classes", [0]))) + 1).tolist()
    return [
        Segment(start, stop, _build_alpha(shape, points, slice(start, start + 1)).shape[1])
        for start, stop in itertools.pairwise([0, *changes, count])
        if stop > start
    ]


def _require_valid_size(segments: list[Segment]) -> None:
    if not segments:
        raise ValueError(
            "no point exists: a peak needs alpha_0 >= classes * floor, and the simplex p1 + p2 < 1"
        )
    if (size := sum((stop - start) * classes for start, stop, classes in segments)) > MAX_ELEMENTS:
        raise ValueError(f"the grid has {size:,} values of alpha; the limit is {MAX_ELEMENTS:,}")


def _split_blocks(segments: list[Segment]) -> Iterator[slice]:
    for start, stop, classes in segments:
        step = max(16, BLOCK_ELEMENTS // classes)
        yield from (slice(first, min(first + step, stop)) for first in range(start, stop, step))
