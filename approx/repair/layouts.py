"""Where the axes of a graph's node lie in its term.

Reshapes that only add or remove axes of length 1 change the layout and not the term, so that
`x.sum(-1)[..., None]` and `x.sum(-1, keepdims=True)` are the same term.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from approx.graph.nodes import BasicIndex, Shape
from approx.repair.terms import Term, make_term, rebuild_term

type AxisMap = tuple[int | None, ...]


class UnsupportedError(ValueError):
    """The function does something for which no source can be generated."""


class AxisLayout(NamedTuple):
    """`axes` has for each axis of the node that of `term`, or None if it does not vary there."""

    term: Term
    axes: AxisMap


def get_natural_axes(shape: Shape) -> AxisMap:
    return tuple(n - len(shape) if length > 1 else None for n, length in enumerate(shape))


def make_natural_layout(term: Term) -> AxisLayout:
    return AxisLayout(term, get_natural_axes(term.shape))


def parse_key(items: Sequence[str]) -> tuple[BasicIndex, ...]:
    def parse_item(item: str) -> BasicIndex:
        if ":" in item:
            return slice(*(int(bound) if bound else None for bound in item.split(":")))
        return {"...": ..., "None": None}[item] if item in ("...", "None") else int(item)

    return tuple(map(parse_item, items))


def index_term(term: Term, items: Sequence[str]) -> Term:
    """`term[..., *items]`. New axes are added at the leaves, so that equal terms stay equal."""
    items = list(items)
    while items[:1] == [":"]:
        del items[0]
    if not items:
        return term
    arrays = [x for x in term.inputs if x.is_array]
    is_uniform = term.is_elementwise and all(x.shape == term.shape for x in arrays)
    if is_uniform and set(items) <= {":", "None"}:
        return rebuild_term(term, (index_term(x, items) if x.is_array else x for x in term.inputs))
    key = ("...", *items)
    shape = np.broadcast_to(False, term.shape)[parse_key(key)].shape
    return make_term("index", term, attribute=key, shape=shape)


def move_axes(layout: AxisLayout, axes: AxisMap, rank: int | None = None) -> Term:
    """The term with its axes at `axes`, and with `rank` axes in all if that is given."""
    term = layout.term
    moves = [(a, b) for a, b in zip(layout.axes, axes, strict=True) if a and b]
    if not term.is_array or (rank is None and not moves):
        return term
    if rank is not None:
        moves.insert(0, (-1 - len(term.shape), -1 - rank))
    items: list[str] = []
    for (source, target), (next_source, next_target) in zip(
        moves, [*moves[1:], (0, 0)], strict=True
    ):
        old, new = next_source - source - 1, next_target - target - 1
        items += [":"] * min(old, new) + ["0"] * (old - new) + ["None"] * (new - old)
        items += [":"] * bool(next_source)
    return index_term(term, items)


def align_layouts(layouts: Sequence[AxisLayout], shape: Shape) -> tuple[list[Term], AxisMap]:
    """The terms of an elementwise operation's operands in one layout, and that layout's axes."""
    padded = [AxisLayout(x.term, (None,) * (len(shape) - len(x.axes)) + x.axes) for x in layouts]
    is_varying = [any(column) for column in zip(*(x.axes for x in padded), strict=True)]
    covering = (x for x in padded if list(map(bool, x.axes)) == is_varying)
    natural = tuple(n - len(shape) if varies else None for n, varies in enumerate(is_varying))
    widest = max(covering, key=lambda x: len(x.term.shape), default=None)
    axes = widest.axes if widest else natural
    return [move_axes(x, axes) for x in padded], axes


def materialize_layout(layout: AxisLayout, shape: Shape) -> Term:
    """A term of exactly this shape."""
    term = move_axes(layout, get_natural_axes(shape), len(shape))
    if term.shape != shape or not term.is_array:
        raise UnsupportedError(
            f"fn broadcasts {term.shape} to {shape}; expected that only in elementwise operations"
        )
    return term


def reshape_layout(layout: AxisLayout, old_shape: Shape, new_shape: Shape) -> AxisLayout:
    if not any(layout.axes):
        return AxisLayout(layout.term, (None,) * len(new_shape))
    if [n for n in old_shape if n != 1] != [n for n in new_shape if n != 1]:
        raise UnsupportedError(
            f"fn reshapes {old_shape} to {new_shape}; expected only axes of length 1 to change"
        )
    axes = iter(axis for axis, n in zip(layout.axes, old_shape, strict=True) if n != 1)
    return AxisLayout(layout.term, tuple(None if n == 1 else next(axes) for n in new_shape))


def expand_key(key: Sequence[BasicIndex], rank: int) -> list[int | slice | None]:
    """A basic index with an item for every axis, and no Ellipsis."""
    items = [item for item in key if item is not ...]
    position = key.index(...) if ... in key else len(key)
    missing = rank - sum(item is not None for item in items)
    return [*items[:position], *[slice(None)] * missing, *items[position:]]


def index_layout(layout: AxisLayout, key: Sequence[BasicIndex]) -> AxisLayout:
    term, old_axes = layout.term, iter(layout.axes)
    items, axes = [":"] * len(term.shape), list[int | None]()
    for item in expand_key(key, len(layout.axes)):
        if item is None:
            axes.append(None)
            continue
        axis = next(old_axes)
        if isinstance(item, slice):
            axes.append(axis)
        else:
            item = slice(item, item + 1 or None)
        if axis:
            bounds = item.start, item.stop, *[item.step] * (item.step is not None)
            items[axis] = ":".join("" if bound is None else str(bound) for bound in bounds)
    term = index_term(term, items)
    return AxisLayout(term, tuple(axis if axis and term.shape[axis] > 1 else None for axis in axes))
