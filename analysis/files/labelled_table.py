"""A user's table of features with a column of labels, of which some may be empty."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from analysis.files import features
from analysis.files.accumulator import RowAccumulator
from analysis.files.labels import UNLABELLED, Classes, find_classes
from analysis.files.reading import Reader, ReadOptions, open_table
from analysis.files.reading.columnar import build_table
from analysis.files.reading.columns import Column, match_names, raise_ambiguous_id
from analysis.files.reading.layout import raise_ambiguous_row
from analysis.files.reading.reader import format_columns
from analysis.files.reading.summaries import SUMMARY_NAME, raise_ambiguous_summary
from analysis.files.reading.table import Batch, Table, raise_ambiguity
from analysis.files.writing import is_escaped
from approx.backends.containers import Reals

MAX_CELLS, MAX_LISTED, MAX_FOOTER_ROWS = 10**9, 100, 3
MARKUP = re.compile(r"\s*(```\w*|[-=_*~:+|\s]*[-=_*~]{2}[-=_*~:+|\s]*|:-:?|-:)\s*")
"""A horizontal rule or a code fence."""


@dataclass(frozen=True)
class LabelledTable:
    numbers: Reals
    """NaN where a value is missing."""
    categories: NDArray[np.object_]
    """The features that are text, with "" where one is missing."""
    classes: Classes
    labels: pa.Table
    """The label column as written in the file, with its name."""
    ids: pa.Table
    unit: str
    row_numbers: NDArray[np.int64]
    summary: str
    is_unmodified: bool
    """Whether every column was used without conversion."""
    texts: Sequence[str] = ()
    """The column `text` of the options, if there is one. Then the table has no other features."""

    def require_labels(self) -> None:
        if (is_missing := self.classes.codes == UNLABELLED).any():
            location = f"{self.unit} {self.row_numbers[is_missing.argmax()]}"
            raise ValueError(
                f"{location} has no label; if NA or the like is a class, pass `unlabelled=''`"
            )

    def build_id_table(
        self, rows: NDArray[np.intp], note: Callable[[str], None], as_csv: bool
    ) -> pa.Table:
        """Return the ids of `rows`, plus their locations as `place` if the ids are not enough."""
        locations = pa.array([f"{self.unit} {n}" for n in self.row_numbers[rows]], pa.string())
        if not self.ids.num_columns:
            return pa.table({"place": locations})
        keys = self.ids.rename_columns(list(map(str, range(self.ids.num_columns))))
        picked = self.ids.take(rows)
        if len(keys.group_by(keys.column_names).aggregate([])) < len(keys):
            note("some rows share an id, so the column place says which one is meant")
        elif as_csv and any(pc.any(is_escaped(column)).as_py() for column in picked.columns):
            note("an id that a spreadsheet would run has a ' in front, so join on the column place")
        else:
            return picked
        return picked.append_column("place", locations)


def read_labelled_table(
    source: str | Path,
    options: ReadOptions,
    progress: Callable[[int], None] = lambda rows: None,
    *,
    compact: bool = False,
    is_label_optional: bool = False,
) -> LabelledTable:
    """Read a table whose labels are in the column `options.label`.

    `compact` lets a large table's columns be shifted and scaled, so that float32 holds them well.
    If `is_label_optional`, a table without that column is read as unlabelled.
    """
    with open_table(source, options) as table:
        label, names = options.label or "", table.sample.schema.names
        if is_label_optional and not (label.isdecimal() or match_names(label, names)):
            table = _append_empty_column(table, label)
        reader = Reader(table, options)
        if options.text:
            return _read_text_table(reader)
        return _read_feature_table(reader, progress, compact)


def convert_frame(frame: pd.DataFrame, codes: NDArray[np.int64]) -> LabelledTable:
    """Apply the rules for files to a DataFrame of features with class `codes`."""
    label = "(given apart)"
    arrays = [_convert_column(column) for _, column in frame.items()]
    labels = pa.array(codes == UNLABELLED, mask=codes == UNLABELLED)
    arrow_table = pa.table([*arrays, labels], [*map(str, frame.columns), label])
    table = build_table(arrow_table.to_batches(), is_array=True)
    return _read_feature_table(Reader(table, ReadOptions(label=label)), lambda rows: None)


def _append_empty_column(table: Table, name: str) -> Table:
    def append_column(batch: pa.RecordBatch) -> pa.RecordBatch:
        return batch.append_column(name, pa.nulls(len(batch), pa.string()))

    def read_batches(numeric: Sequence[int]) -> Iterator[Batch]:
        return ((append_column(batch), numbers) for batch, numbers in table.batches(numeric))

    return replace(table, sample=append_column(table.sample), batches=read_batches)


def _convert_column(column: pd.Series[Any]) -> pa.Array:
    try:
        return pa.array(column, from_pandas=True)
    except pa.ArrowException:
        return pa.array(column.astype("string"))


def _read_text_table(reader: Reader) -> LabelledTable:
    blocks, roles, labels = list(reader), reader.roles, int(reader.options.label is not None)
    column_names = [column.name for column in (*roles.ids, *roles.texts)]
    empty_table = pa.table([pa.array([], pa.string())] * len(column_names), column_names)
    texts = pa.concat_tables([block.texts for block in blocks] or [empty_table])
    row_numbers = np.concatenate([np.empty(0, np.int64), *(block.row_numbers for block in blocks)])
    raw_labels = texts.column(0).to_pylist() if labels else [""] * len(texts)
    codes, names = find_classes(raw_labels, reader.options.unlabelled)
    samples, unit = texts.columns[-1].to_pylist(), reader.table.unit
    if not reader.options.all_rows:
        _require_text_samples(reader, samples, raw_labels, row_numbers)
    has_text = np.array([bool(text.strip()) for text in samples], bool)
    if len(empty_rows := row_numbers[~has_text & (codes != UNLABELLED)]):
        raise ValueError(
            f"{unit} {empty_rows[0]} has a label but no {reader.options.text}; fill it in, or pass "
            f"`skip={','.join(map(str, empty_rows[:MAX_LISTED]))}`"
        )
    if empty_count := int((~has_text).sum()):
        reader.table.remarks.append(f"left out {empty_count:,} with no text")
    return LabelledTable(
        np.empty((len(texts) - empty_count, 0)),
        np.empty((len(texts) - empty_count, 0), object),
        Classes(codes[has_text], names),
        texts.select(range(labels)).filter(has_text),
        texts.select(range(labels, len(roles.ids))).filter(has_text),
        unit,
        row_numbers[has_text],
        reader.format_summary(roles.texts),
        is_unmodified=not reader.table.remarks,
        texts=list(itertools.compress(samples, has_text)),
    )


def _require_text_samples(
    reader: Reader, texts: Sequence[str], labels: Sequence[str], row_numbers: NDArray[np.int64]
) -> None:
    """Any cell is valid text, so these checks replace the parse errors of a numeric table."""
    table = reader.table
    if texts and re.search(SUMMARY_NAME, texts[-1]):
        raise_ambiguous_summary(table, [row_numbers[-1]])
    if table.unit != "line":
        return
    gaps = np.flatnonzero(np.diff(row_numbers) > 1) + 1
    if len(gaps) == 1 and gaps[0] >= max(len(texts) - MAX_FOOTER_ROWS, 2 * MAX_FOOTER_ROWS):
        first = row_numbers[gaps[0]]
        if "\n" not in texts[gaps[0] - 1] and first - 1 not in reader.options.skip:
            lines = ",".join(map(str, row_numbers[gaps[0] :]))
            raise_ambiguous_row(f"line {first}, after the only empty line,", "a footer", lines)
    is_padded = [label[0] == " " for label in labels if label.strip()]
    known_labels = {label.strip() for label in labels if label[:1] != " "} | {""}
    expects_padding = 2 * sum(is_padded) > len(is_padded)
    for text, label, line in zip(texts, labels, row_numbers, strict=True):
        if MARKUP.fullmatch(text) and (not label.strip() or MARKUP.fullmatch(label)):
            raise_ambiguous_row(f"line {line}", "markup", line)
        if not (expects_padding or label.strip() in known_labels):
            readings = {"text after a delimiter": "quote the text", "a class": "remove its space"}
            raise_ambiguity(f"the label {label[:40]!r} on line {line}", readings)


def _read_feature_table(
    reader: Reader, progress: Callable[[int], None], compact: bool = False
) -> LabelledTable:
    roles = reader.roles
    numbers, texts, row_numbers, counters = _read_blocks(reader, progress, compact)
    classes = find_classes(texts.column(0).to_pylist(), reader.options.unlabelled)
    parsed, categories, respelled = _parse_text_columns(reader, texts, row_numbers)
    numbers = np.hstack([numbers, *parsed.values()]) if parsed else numbers
    columns = {column.position: column for column in (*roles.numbers, *roles.texts)}
    # The position in the file of each column of `numbers`.
    positions = [c.position for c in roles.numbers for _ in range(c.width)] + list(parsed)

    annotations = []
    if not reader.options.columns:
        pool_rows = np.flatnonzero(classes.codes == UNLABELLED)
        labelled_rows = np.flatnonzero(classes.codes != UNLABELLED)
        annotations = [
            columns[position]
            for position, values in [*zip(positions, numbers.T, strict=True), *categories.items()]
            if columns[position].width == 1
            and features.is_annotation(values, pool_rows, labelled_rows)
        ]
    kept = {*positions, *categories} - {column.position for column in (*counters, *annotations)}
    if reader.table.is_array and not kept:
        counters, annotations, kept = [], [], {*positions, *categories}
    encoded = [position for position in categories if position in kept]
    described = {
        "not used, as a row counter:": counters,
        "not used, as filled only on labelled rows:": annotations,
        "ignored case and spacing in": respelled,
        "encoded the categories of": [columns[position] for position in encoded],
    }
    remarks = [f"{remark} {format_columns(group)}" for remark, group in described.items() if group]
    if not kept:
        problem = "a table needs one column of labels, and at least one of numbers or categories"
        raise ValueError("; ".join([problem, *remarks]))

    indices = np.argsort(positions, stable=True) if parsed else range(len(positions))
    if parsed or not kept >= set(positions):
        numbers = numbers.take([index for index in indices if positions[index] in kept], axis=1)
    if missing_count := int(np.isnan(numbers[:, np.isnan(numbers.min(axis=0))]).sum()):
        remarks.append(
            f"filled and marked {missing_count:,} missing value{'s' * (missing_count > 1)}"
        )
    used = [column for position, column in columns.items() if position in kept]
    return LabelledTable(
        numbers,
        np.array([categories[x] for x in encoded], object).reshape(-1, len(numbers)).T,
        classes,
        texts.select([0]),
        texts.select(range(1, len(roles.ids))),
        reader.table.unit,
        row_numbers,
        "; ".join([reader.format_summary(used), *remarks]),
        is_unmodified=not (remarks or reader.table.remarks or reader.list_unused_columns(used)),
    )


def _parse_text_columns(
    reader: Reader, texts: pa.Table, row_numbers: NDArray[np.int64]
) -> tuple[dict[int, Reals], dict[int, NDArray[np.object_]], list[Column]]:
    """The numbers and the categories by position, and the columns whose spellings were merged."""
    numbers, categories, respelled = {}, {}, list[Column]()
    roles, is_selected = reader.roles, bool(reader.options.columns)
    for column, chunks in zip(roles.texts, texts.columns[len(roles.ids) :], strict=True):
        stripped = pc.utf8_trim_whitespace(chunks).combine_chunks()
        if features.has_numeric_values(stripped):
            numbers[column.position] = reader.parse_column(column, stripped, row_numbers)
        elif is_selected or features.is_category(column, stripped):
            normalized = features.normalize_categories(column, stripped, is_selected)
            categories[column.position] = normalized.to_numpy(zero_copy_only=False)
            if len(normalized.unique()) < len(stripped.unique()):
                respelled.append(column)
    return numbers, categories, respelled


def _read_blocks(
    reader: Reader, progress: Callable[[int], None], compact: bool
) -> tuple[Reals, pa.Table, NDArray[np.int64], list[Column]]:
    """The numbers, the texts, the number of each row, and the columns that are row counters."""
    blocks, values, roles = [], RowAccumulator(compact), reader.roles
    value_columns = [column for column in roles.numbers for _ in range(column.width)]
    candidates = [
        index
        for index, column in enumerate(value_columns)
        if not reader.options.columns and features.has_distinct_integers(column.values)
    ]
    for block in reader:
        if np.isinf(block.values).any():
            row, index = np.argwhere(np.isinf(block.values))[0]
            location = reader.locate(block.row_numbers[row], index)
            raise ValueError(f"{location} is infinite; expected a finite number")
        if reader.row_count * (block.values.shape[1] + len(roles.texts)) > MAX_CELLS:
            raise ValueError(f"it has more than the limit of {MAX_CELLS:,} cells")
        # Compaction rescales the values, so the candidates are copied first.
        blocks.append(block._replace(values=block.values[:, candidates]))
        values.append(block.values)
        progress(reader.row_count)
    counters = []
    for index, integers in zip(candidates, np.vstack([b.values for b in blocks]).T, strict=True):
        if not features.has_distinct_integers(integers):
            continue
        if features.is_row_counter(integers):
            counters.append(value_columns[index])
        elif features.is_monotonic(integers) and not reader.table.is_array:
            raise_ambiguous_id(value_columns[index], "is sorted and has distinct integers")
    texts = pa.concat_tables(block.texts for block in blocks)
    row_numbers = np.concatenate([block.row_numbers for block in blocks])
    return values.concatenate(), texts, row_numbers, counters
