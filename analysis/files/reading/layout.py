"""Rule 1: header detection, and the check that each later line is a sample."""

import itertools
import re
import statistics
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from analysis.files.reading.cells import Values, is_numeric, is_word, parse_number
from analysis.files.reading.columns import ROW_NAME, is_counter, match_names, to_snake_case
from analysis.files.reading.table import Batch, ReadOptions, get_block_length, raise_ambiguity


class Record(NamedTuple):
    line: int
    cells: list[str]
    has_hash: bool = False


class Layout:
    """The layout inferred from the first records. `numeric` indexes the numeric columns."""

    def __init__(self, first: Sequence[Record], options: ReadOptions) -> None:
        self.options, self.empty_line, self.max_cells = options, 0, sys.maxsize
        records = [record for record in first if any(record.cells)]
        if options.text:
            self._infer_text_layout(records)
        else:
            self._infer_numeric_layout(records)

    def _infer_text_layout(self, records: list[Record]) -> None:
        """Find the header by the name of the text column, since any cell is valid text."""
        header = next((r for r in records if match_names(self.options.text, r.cells)), None)
        if header is None:
            preview = ", ".join(repr(x[:30]) for record in records[:1] for x in record.cells[:20])
            detail = f"it begins {preview}" if preview else "it is empty"
            raise ValueError(f"no header names a column {self.options.text!r}; {detail}")
        self.header: Record | None = header
        self.names, self.numeric = [name.strip() for name in header.cells], list[int]()
        # A footer or an unquoted delimiter changes a row's length, so only common lengths fit.
        rows = [record.cells for record in records if record.line > header.line]
        width, lengths = len(self.names), [len(row) for row in rows]
        is_common = lengths.count(width - 1) > 2 and all(row[-1].strip() for row in rows)
        omits_label = self._ends_with_label(self.names) and (is_common or self.options.all_rows)
        self.min_cells = width - omits_label
        self.max_cells = max(width, min(lengths, default=0))
        self.titles = [record.line for record in records if record.line < header.line]
        self.preamble_end = header.line

    def _infer_numeric_layout(self, records: list[Record]) -> None:
        options = self.options
        content = [record for record in records if not record.has_hash]
        body = [record for record in records if any(map(is_numeric, record.cells))]
        body = [r for r in body if not r.has_hash] or body or (content if options.label else [])
        if not body:
            raise ValueError("found no rows of numbers")
        width = statistics.mode(len(record.cells) for record in reversed(body))
        # An empty last label is often omitted together with its delimiter.
        width += any(len(r.cells) == width + 1 and self._ends_with_label(r.cells) for r in content)
        get_block_length(width)  # Raises if there are too many columns.
        columns = list(itertools.zip_longest(*(r.cells for r in body[1:] or body), fillvalue=""))
        margins = [sum(is_numeric(x) or -is_word(x) for x in c) for c in columns[:width]]
        self.numeric = [i for i, margin in enumerate(margins) if margin > 0]
        samples = [r for r in body if self._is_numeric_row(r.cells)]
        samples = [record for record in samples if len(record.cells) >= width - 1] or body
        above = [record for record in records if record.line < samples[0].line]
        self.header = None if options.header is False else self._find_header(above, samples, width)

        names = [*(self.header.cells if self.header else ()), *[""] * width][:width]
        is_unused = [not any(column) for column in columns] + [True] * width
        while not names[-1] and is_unused[len(names) - 1] and not self._ends_with_label(names):
            names.pop()
        self.names = [name.strip() for name in names]
        self.min_cells = len(names) - self._ends_with_label(names)
        lines = [*(record for record in above if not record.has_hash), samples[0]]
        self.titles = [record.line for record in itertools.takewhile(self._is_title, lines[:-1])]
        before_data = lines[len(self.titles)].line - 1 if self.titles else 0
        self.preamble_end = self.header.line if self.header else before_data

    def read_batches(self, records: Iterable[Record]) -> Iterator[Batch]:
        samples, width = filter(self._is_sample, records), len(self.names)
        while part := list(itertools.islice(samples, get_block_length(width))):
            flat = pa.array([[*r.cells, ""][:width] for r in part], pa.list_(pa.string())).values
            yield self.build_batch(flat), np.array([record.line for record in part])

    def build_batch(self, cells: pa.StringArray) -> pa.RecordBatch:
        """Arrange `cells`, which are in row-major order, as columns."""
        indices = np.arange(len(cells)).reshape(-1, len(self.names))
        by_column, row_count = cells.take(indices.T.ravel()), len(indices)
        arrays = [by_column.slice(start, row_count) for start in range(0, len(cells), row_count)]
        return pa.record_batch(arrays, self.names)

    def _is_sample(self, record: Record) -> bool:
        line, row, width = record.line, record.cells, len(self.names)
        fits = self.min_cells <= len(row) <= self.max_cells and not "".join(row[width:]).strip()
        if line <= self.preamble_end:
            return False
        if record.has_hash and (self.options.comments or not self.options.text):
            is_row_like = not any(is_word(row[i]) for i in self.numeric if 0 < i < len(row))
            if fits and is_row_like and any(row[1:]) and not self.options.comments:
                _raise_ambiguous_line(line, "a comment", "comments")
            return False
        if not any(map(str.strip, row)):
            # pandas writes a row of NaN without ids like this. Only trailing ones are ignored.
            self.empty_line = self.empty_line or line * (len(self.numeric) == width)
            return False
        if gap := self.empty_line:
            raise_ambiguous_row(f"empty line {gap}", "a gap", gap, "fill it in")
        if len(row) == width - 1 and not fits and self._ends_with_label(self.names):
            raise_ambiguous_row(f"short line {line}", "a footer", line)
        if not fits:
            raise ValueError(f"line {line} has {len(row)} cells, but the table has {width}")
        if self.header and row == self.header.cells:
            raise_ambiguous_row(f"line {line}", "the header again", line, "rename a column")
        return True

    def _find_header(self, above: list[Record], samples: list[Record], width: int) -> Record | None:
        first = samples[0].cells
        lines = [r for r in above if not r.has_hash and self._could_be_header(r.cells, first)]
        if len(lines) > 1:
            a, b = lines[-2].line, lines[-1].line
            raise_ambiguity("the header", {f"line {a}": f"`skip={b}`", f"line {b}": f"`skip={a}`"})
        line, names, has_hash = above[-1] if above else Record(0, [])
        keys = np.array([parse_number(record.cells[0]) for record in samples])
        is_key = np.isnan(keys).any() or ((keys % 1 == 0).all() and len(set(keys)) == len(keys))
        # R's write.table gives the row names no heading.
        is_one_short = 1 < sum(map(is_word, names)) == len(names) == width - 1
        if is_one_short and is_key and not (lines or has_hash):
            if not (np.isnan(keys).any() or is_counter(keys, 2) or self.options.header):
                fixes = {"a title": f"`skip={line}`", "R's header": "`header=True`"}
                raise_ambiguity(f"line {line}", fixes)
            return Record(line, ["", *names])
        if lines or self._is_header_of_numbers(samples):
            return (lines or samples)[0]
        # numpy.savetxt writes its header as a comment.
        names = [name.lstrip("# ") for name in names][names[:1] == ["#"] :]
        return Record(line, names) if has_hash and self._could_be_header(names, first) else None

    def _could_be_header(self, row: list[str], sample: list[str]) -> bool:
        is_full = 2 * sum(map(bool, row[1:] or row)) > sum(map(bool, sample[1:]))
        excess = [*sample[len(row) :], *row[len(sample) + bool(self.options.label) :]]
        words = sum(is_word(row[i]) for i in self.numeric if i < len(row))
        return not any(excess) and is_full and 2 * words >= len(self.numeric)

    def _is_header_of_numbers(self, samples: list[Record]) -> bool:
        """Detect a header such as 0, 1, 2, which could also be a sample."""
        (line, row, _), *later = samples
        options, corner = self.options, row[0].strip()
        requested = (options.label, *options.ids, *options.columns)
        if options.header or any(is_word(x) for name in requested for x in match_names(name, row)):
            return True
        values = _parse_numbers(row)
        rises, counts = len(values) > 1 and (np.diff(values) > 0).all(), is_counter(values, 2)
        is_distinct = later and corner != later[0].cells[0]
        has_id_heading = is_distinct and (not corner or ROW_NAME.fullmatch(to_snake_case(corner)))
        if has_id_heading and rises and (counts or corner):
            return True
        is_outlier = _is_outlier(row, [record.cells for record in later])
        if has_id_heading or is_outlier or (counts and values[0] == 0) or not self.numeric:
            _raise_ambiguous_line(line, "a header", "header")
        return False

    def _is_numeric_row(self, row: list[str]) -> bool:
        matches = (i for i in self.numeric if i < len(row) and is_numeric(row[i]))
        # Counting stops at a majority.
        return next(itertools.islice(matches, len(self.numeric) // 2, None), None) is not None

    def _is_title(self, record: Record) -> bool:
        if self.header:
            return record.line < self.header.line
        # A malformed sample must not be classified as a title.
        first, *others = record.cells
        is_alone = not any(others) and (0 in self.numeric or not others)
        is_prose = len(record.cells) != len(self.names) and not (_parse_numbers(others) % 1).any()
        return is_word(first) and (is_alone or is_prose)

    def _ends_with_label(self, row: Sequence[str]) -> bool:
        label = self.options.label
        return label == str(len(row)) or bool(match_names(label, row[-1:]))


def raise_ambiguous_row(subject: str, meaning: str, lines: object, fix: str = "") -> NoReturn:
    """Raise for `lines` that could be samples, or have that `meaning` and need to be skipped."""
    raise_ambiguity(subject, {meaning: f"`skip={lines}`", "a row": fix or "`all_rows=True`"})


def _raise_ambiguous_line(line: int, meaning: str, option: str) -> NoReturn:
    raise_ambiguity(f"line {line}", {meaning: f"`{option}=True`", "a row": f"`{option}=False`"})


def _is_outlier(row: list[str], later: list[list[str]]) -> bool:
    """Return whether a row of distinct numbers has a header property that no other has."""

    def is_sorted(cells: list[str]) -> bool:
        return len(set(np.sign(np.diff(_parse_numbers(cells))))) == 1

    def count_decimals(cells: list[str]) -> list[int]:
        return [len(re.sub(r"^[^.,]*[.,]?", "", x.strip())) for x in cells if is_numeric(x)] or [0]

    values, others = _parse_numbers(row), [cells for cells in later if cells != row]
    if len(others) < 3 or not 1 < len(values) == len(set(values)):
        return False
    is_regular = len(values) > 6 or (len(values) > 3 and np.ptp(np.diff(values)) < 1e-9)
    is_only_repeat = len(set(map(tuple, others))) == len(others) < len(later)
    is_ordered = is_only_repeat or (is_regular and not any(map(is_sorted, others)))
    is_ordered &= is_sorted(row)
    decimals = max(count_decimals(row))
    return is_ordered or all(statistics.median_low(count_decimals(x)) > decimals for x in others)


def _parse_numbers(row: list[str]) -> Values:
    return np.array([x for x in map(parse_number, row) if np.isfinite(x)])
