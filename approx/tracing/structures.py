"""Arguments and results as trees of tuples, lists, dicts and dataclasses, with arrays as leaves."""

import copy
import dataclasses
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from approx.backends.conversion import copy_to_host


def map_leaves(convert: Callable[[object], object], tree: Any) -> Any:
    """The same tree with each leaf converted."""
    kind = type(tree)
    if issubclass(kind, (tuple, list)):
        items = [map_leaves(convert, item) for item in tree]
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    if issubclass(kind, dict):
        result = copy.copy(tree)
        for key, item in tree.items():
            result[key] = map_leaves(convert, item)
        return result
    if kind is SimpleNamespace or hasattr(kind, "__dataclass_fields__"):
        result = copy.copy(tree)
        for name in _list_attributes(tree):
            object.__setattr__(result, name, map_leaves(convert, getattr(tree, name)))
        return result
    return convert(tree)


def list_leaves(tree: Any) -> list[Any]:
    return [leaf for _, leaf in list_leaves_with_paths(tree)]


def list_leaves_with_paths(tree: Any, path: str = "") -> list[tuple[str, Any]]:
    """Each leaf, in the order of `map_leaves`, after the Python suffix that selects it."""
    kind = type(tree)
    if issubclass(kind, (tuple, list)):
        children = [(f"[{index}]", item) for index, item in enumerate(tree)]
    elif issubclass(kind, dict):
        children = [(f"[{key!r}]", item) for key, item in tree.items()]
    elif kind is SimpleNamespace or hasattr(kind, "__dataclass_fields__"):
        children = [(f".{name}", getattr(tree, name)) for name in _list_attributes(tree)]
    else:
        return [(path, tree)]
    return [pair for key, item in children for pair in list_leaves_with_paths(item, path + key)]


def _list_attributes(record: Any) -> list[str]:
    if hasattr(record, "__dict__"):
        return list(vars(record))
    return [field.name for field in dataclasses.fields(record)]


def are_equal(result: object, other: object) -> bool:
    """Whether two trees have equal arrays, with NaN equal to NaN. Text and None are ignored."""
    first, second = (
        [copy_to_host(x) for x in list_leaves(tree) if not isinstance(x, str | bytes | None)]
        for tree in (result, other)
    )
    return len(first) == len(second) and all(
        np.array_equal(x, y, equal_nan=True) for x, y in zip(first, second, strict=True)
    )
