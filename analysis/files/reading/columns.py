"""Rule 2: content determines a column's role. A name alone never excludes fractional numbers."""

import itertools
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from analysis.files.reading import cells
from analysis.files.reading.table import ReadOptions, Table, raise_ambiguity

ID_NAME = re.compile(
    r"(.*_)?(ids?|idx|index|indices|labels?|uuid|uid|filename|path)"
    r"|id_\D.*|row(_?(names?|n(o|r|um|umber)))?|unnamed_\d+|index_level_\d+|level_0|y_(true|pred)"
    r"|(image|img|sample|item|row|file|user)id"
)
AMBIGUOUS_NAME = re.compile(
    r"(.*_)?(class|target|pred|predicted|prediction|truth|category|fold|split|epoch|seed|round|no)"
    r"|[nxy]|nr|num|number|sample|item|image|photo|key|name|file|gt|step|year|group|subject|patient"
)
ROW_NAME = re.compile(rf"{ID_NAME.pattern}|name|sample|item|image|photo|key|file|class")
SUM_NAME = re.compile(r"(.*_)?(sum|total|strength)|(alpha|a)_?0")
MEASURE_NAME = re.compile(r"(?!row|sample).+_(index|path)")


class Column(NamedTuple):
    """A column inferred from its first rows. `values` is NaN for each non-numeric cell."""

    position: int
    name: str
    kind: Literal["numbers", "vectors", "text", "empty", "other"]
    values: cells.Values = np.empty(0)
    width: int = 1

    def __str__(self) -> str:
        return f"column {self.position + 1}" + (f" ({self.name!r})" if self.name else "")

    @property
    def is_integer(self) -> bool:
        return self.kind == "numbers" and not any(x % 1 > 0 for x in self.values.tolist())


class Roles(NamedTuple):
    """In a table of features, the label is the first of `ids`, and `texts` may be categories."""

    numbers: list[Column]
    ids: list[Column]
    texts: list[Column]


def assign_roles(table: Table, options: ReadOptions) -> Roles:
    """Apply `ids` and `columns`, infer the other roles, and raise if one is ambiguous."""
    columns = _infer_columns(table.sample)
    ids = _find_columns([*filter(None, [options.label]), *options.ids], columns)
    if options.text:
        if options.columns:
            raise ValueError(
                "`columns` does not apply with `text`, which gives all the features; got "
                + ",".join(options.columns)
            )
        return Roles([], ids, _find_columns([options.text], columns))
    selected, id_positions = _find_columns(options.columns, columns), {c.position for c in ids}
    candidates = [column for column in selected or columns if column.position not in id_positions]
    while candidates and not (selected or candidates[0].name or candidates[0].kind != "empty"):
        del candidates[0]
    if options.label:
        used = candidates if selected else _select_features(candidates, table)
        numbers = [c for c in used if c.kind in ("numbers", "vectors")]
        return Roles(numbers, ids, [c for c in used if c.kind not in ("numbers", "vectors")])
    classes = candidates if selected else _select_classes(candidates, table)
    if (class_count := sum(column.width for column in classes)) < 2:
        raise ValueError(
            f"each of at least 2 classes needs a column of numbers; found {class_count}; "
            "see `columns`"
        )
    inferred = {c.position for c in columns if _is_id_column(c, table) and not (selected and ids)}
    id_columns = (id_positions | inferred) - {column.position for column in classes}
    return Roles(classes, [columns[position] for position in sorted(id_columns)], [])


def to_snake_case(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", spaced).strip("_").lower()


def match_names(query: str | None, names: Sequence[str]) -> list[str]:
    """Return the names equal to `query` or, if there are none, those equal ignoring case."""
    matches = [name for name in names if query and name.strip().casefold() == query.casefold()]
    return [name for name in matches if name == query] or matches


def is_counter(values: cells.Values, min_rows: int) -> bool:
    return len(values) >= min_rows and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _infer_columns(sample: pa.RecordBatch) -> list[Column]:
    """Columns of text that hold only canonical numbers are parsed together, for speed."""
    arrays, values = sample.columns, np.full((sample.num_columns, 1), np.nan)
    if len(sample) and {array.type for array in arrays} == {pa.string()}:
        values = cells.parse_canonical_numbers(pa.concat_arrays(arrays)).reshape(len(arrays), -1)
    is_parsed = (~np.isnan(values).any(axis=1)).tolist()
    return [
        Column(i, name, "numbers", values[i]) if is_parsed[i] else _infer_column(i, name, arrays[i])
        for i, name in enumerate(sample.schema.names)
    ]


def _infer_column(position: int, name: str, array: pa.Array) -> Column:
    kind = getattr(array, "storage", array).type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return Column(position, name, "numbers", cells.cast_to_numbers(array))
    if "binary" in str(kind):
        return Column(position, name, "other")
    texts = cells.cast_to_text(array[: 1 if pa.types.is_nested(kind) else None]).to_pylist()
    values = np.array([cells.parse_number(text) for text in texts])
    if 2 * np.count_nonzero(np.isnan(values)) < len(values):
        return Column(position, name, "numbers", values)
    if not (filled := [text for text in texts if not cells.is_missing(text)]):
        return Column(position, name, "empty")
    if 2 * sum(bool(cells.VECTOR.fullmatch(text)) for text in filled) > len(filled):
        width = len(cells.cast_to_lists(pa.array(filled[:1]))[0])
        return Column(position, name, "vectors", width=width)
    is_numeric = 2 * sum(map(cells.is_numeric, filled)) >= len(filled)
    return Column(position, name, "numbers" if is_numeric else "text", values)


def _is_id_column(column: Column, table: Table) -> bool:
    is_index = column.position in table.index
    if column.kind in ("text", "other") or (is_index and table.unit == "row"):
        return True
    return column.is_integer and (is_index or bool(ID_NAME.fullmatch(to_snake_case(column.name))))


def raise_ambiguous_id(column: Column, reason: str) -> NoReturn:
    options = {"an id": f"`ids={column.position + 1}`", "data": "list it in `columns`"}
    raise_ambiguity(f"{column}, which {reason},", options)


def _select_features(candidates: list[Column], table: Table) -> list[Column]:
    def is_feature(c: Column) -> bool:
        # A measurement such as body_mass_index is not monotonic, unlike a row index.
        is_measure = MEASURE_NAME.fullmatch(to_snake_case(c.name)) and any(np.diff(c.values) <= 0)
        is_data = c.kind == "text" or (c.is_integer and is_measure)
        return not _is_id_column(c, table) or (bool(is_data) and c.position not in table.index)

    return list(filter(is_feature, candidates))


def _select_classes(candidates: list[Column], table: Table) -> list[Column]:
    vectors = [c for c in candidates if c.kind == "vectors"]
    classes = [c for c in candidates if c.kind != "vectors" and not _is_id_column(c, table)]
    fractional = sum(c.kind == "numbers" and not c.is_integer for c in classes)
    if len(vectors) + (fractional > 1 and table.unit == "line") > 1:
        options = {str(c): f"`columns={c.position + 1}`" for c in vectors}
        raise_ambiguity("alpha", options | {"other columns": "list them in `columns`"})
    if vectors or table.is_array or not classes:
        return vectors or classes
    positions = {column.position for column in classes}
    for column in candidates:
        is_class = column.position in positions
        is_integer = is_class and column.is_integer
        if is_class and not (is_integer or column.position in table.index):
            continue
        words = to_snake_case(column.name)
        is_inside = classes[0].position < column.position < classes[-1].position
        is_known_id = ID_NAME.fullmatch(words) and (fractional or not column.is_integer)
        is_index_like = is_integer and is_counter(column.values, 3 if fractional else 6)
        varies = is_integer and len(column.values) > 3 and len(set(column.values)) > 1
        checks = {
            "lies between class columns": is_inside and not is_class and not is_known_id,
            "has no name": is_class and column.position in table.index,
            "has integers and an id-like name": is_integer and AMBIGUOUS_NAME.fullmatch(words),
            "counts up like an index": len(classes) > 2 and is_index_like,
            "has integers among fractional columns": fractional > 1 and varies,
        }
        for reason in filter(checks.get, checks):
            raise_ambiguous_id(column, reason)
    if len(classes) > 2 and all(column.kind == "numbers" for column in classes):
        _reject_sum_columns(classes, min_rows=3 if fractional else 5)
    return classes


@np.errstate(all="ignore")
def _reject_sum_columns(classes: list[Column], min_rows: int) -> None:
    """Raise if a column is the sum of the others. Fewer than `min_rows` may be by chance."""
    values = np.column_stack([column.values for column in classes])
    others = values.sum(axis=1, keepdims=True) - values
    is_varied = len({row.tobytes() for row in np.round(values / values[:, :1], 2)}) >= min_rows
    for column in itertools.compress(classes, np.isclose(values, others, 5e-3, 0).all(axis=0)):
        if is_varied or SUM_NAME.fullmatch(to_snake_case(column.name)):
            raise_ambiguous_id(column, "is the sum of the others")


def _find_columns(queries: Sequence[str], columns: list[Column]) -> list[Column]:
    names, positions = [column.name for column in columns], list[int]()
    for item in queries:
        matches, span = match_names(item, names), re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", item)
        if len(matches) > 1:
            raise ValueError(f"several columns are named {item!r}; give a position from 1")
        if matches:
            positions.append(names.index(matches[0]))
        elif span and 1 <= int(span[1]) <= int(span[2] or span[1]) <= len(names):
            positions += range(int(span[1]) - 1, int(span[2] or span[1]))
        else:
            available = "".join(f"{name!r}, " for name in names[:20] if name)
            raise ValueError(f"no column {item!r}; choose from {available}positions 1-{len(names)}")
    if len(set(positions)) < len(positions):
        raise ValueError(f"{','.join(queries)} names a column twice")
    return [columns[position] for position in positions]
