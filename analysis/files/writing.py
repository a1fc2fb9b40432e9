"""Writing tables in the format that a suffix selects. Text never becomes a spreadsheet formula."""

import gzip
import io
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
lazy import pandas as pd
lazy from openpyxl import Workbook
lazy from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

from analysis.files.output import atomic_file, is_special_file

# A formula with leading apostrophes gets one more, so that removing one always restores the text.
FORMULA = r"^'*(\s*[-+=@]|[\t\r])"
NUMBER = r"^\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
# Some locales' spreadsheets also split at semicolons and tabs, and readers skip lines with a #.
NEEDS_QUOTES = r'[",;\t\r\n]|^\s*#'
CHUNK_ROW_COUNT = 1 << 16
MAX_SHEET_ROWS, MAX_CELL_LENGTH = (1 << 20) - 1, 32_767

type TableWriter = Callable[[Iterable[pa.Table], BinaryIO], None]


def write_csv(tables: Iterable[pa.Table], stream: BinaryIO, delimiter: str = ",") -> None:
    """Floats get the shortest digits that read back as the same float64."""
    for index, table in enumerate(map(rename_duplicate_columns, tables)):
        if index == 0:
            names = _format_cells(pa.array(table.column_names)).to_pylist()
            stream.write(delimiter.join(names).encode() + b"\n")
        for batch in filter(len, table.to_batches(CHUNK_ROW_COUNT)):
            lines = pc.binary_join_element_wise(*map(_format_cells, batch.columns), delimiter)
            text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
            stream.writelines([text[0].as_buffer(), b"\n"])


def write_gzip_csv(tables: Iterable[pa.Table], stream: BinaryIO) -> None:
    # Digits of floats compress little, so a higher level only costs time.
    with gzip.GzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0) as compressed:
        write_csv(tables, compressed)  # type: ignore[arg-type]


def write_parquet(tables: Iterable[pa.Table], stream: BinaryIO) -> None:
    first = next(tables := map(rename_duplicate_columns, tables))
    with pyarrow.parquet.ParquetWriter(stream, first.schema, use_dictionary=False) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def write_workbook(tables: Iterable[pa.Table], stream: BinaryIO) -> None:
    # All rows are validated first, since openpyxl cannot abandon a sheet cleanly.
    parts = list(_limit_to_sheet(map(rename_duplicate_columns, tables)))
    sheet = (workbook := Workbook(write_only=True)).create_sheet()

    def create_cell(value: object) -> object:
        if isinstance(value, float):
            if math.isnan(value):
                return None
            # openpyxl would round to 16 digits.
            cell = WriteOnlyCell(sheet, repr(value))
            cell.data_type = "n" if math.isfinite(value) else "s"
        elif isinstance(value, str):
            cell = WriteOnlyCell(sheet, value)
            cell.data_type = "s"
        else:
            return value
        return cell

    sheet.append(list(map(create_cell, parts[0].column_names)))
    for table in parts:
        for row in zip(*(column.to_pylist() for column in table.columns), strict=True):
            sheet.append(list(map(create_cell, row)))
    workbook.save(stream)


WRITERS: dict[str, TableWriter] = {
    ".csv": write_csv,
    ".tsv": partial(write_csv, delimiter="\t"),
    ".csv.gz": write_gzip_csv,
    ".xlsx": write_workbook,
    ".parquet": write_parquet,
}


def get_table_writer(path: Path | None) -> TableWriter:
    """The writer for the suffix of `path`. Standard output, pipes and devices default to CSV."""
    for suffix, writer in WRITERS.items():
        if path is not None and path.name.lower().endswith(suffix):
            return writer
    if path is None or is_special_file(path):
        return write_csv
    raise ValueError(f"the output {path} has no known suffix; expected {', '.join(WRITERS)}")


def escapes_formulas(path: Path | None) -> bool:
    """Whether the format has untyped cells, so that text like a formula gets an apostrophe."""
    return get_table_writer(path) not in (write_parquet, write_workbook)


def save_tables(tables: Iterable[pa.Table], path: Path) -> None:
    """Write consecutive parts of one table atomically."""
    write_table = get_table_writer(path)
    tables = iter(tables)
    # An error in the first part then creates no directory.
    first = next(tables)
    with atomic_file(path) as stream:
        write_table(itertools.chain([first], tables), stream)


def rename_duplicate_columns(table: pa.Table) -> pa.Table:
    """The first column of each name keeps it, and later ones get a number, as in `score_2`."""
    names: list[str] = []
    for name in table.column_names:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        unused = (x for x in numbered if x not in (*names, *table.column_names))
        names.append(next(unused) if name in names else name)
    return table.rename_columns(names)


def convert_to_arrow(frame: pd.DataFrame) -> pa.Table:
    return pa.Table.from_pandas(frame, preserve_index=False)


def encode_csv(frame: pd.DataFrame) -> bytes:
    write_csv([convert_to_arrow(frame)], stream := io.BytesIO())
    return stream.getvalue()


def is_escaped(text: pa.Array) -> pa.Array:
    return pc.and_not(
        pc.match_substring_regex(text, FORMULA), pc.match_substring_regex(text, NUMBER)
    )


def _format_cells(column: pa.Array) -> pa.Array:
    text = column.cast(pa.string()).fill_null("")
    if pa.types.is_primitive(column.type):
        return text
    text = pc.if_else(is_escaped(text), pc.binary_join_element_wise("'", text, ""), text)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, NEEDS_QUOTES), quoted, text)


def _limit_to_sheet(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    row_count = 0
    for table in tables:
        if (row_count := row_count + len(table)) > MAX_SHEET_ROWS:
            raise ValueError(f".xlsx holds at most {MAX_SHEET_ROWS:,} rows; use .csv or .parquet")
        columns = [x.to_pylist() for x in table.columns if not pa.types.is_primitive(x.type)]
        for text in filter(None, itertools.chain(table.column_names, *columns)):
            if len(text) > MAX_CELL_LENGTH or ILLEGAL_CHARACTERS_RE.search(text):
                raise ValueError(
                    f".xlsx cannot hold {text[:40]!r}, which has a control character or over "
                    f"{MAX_CELL_LENGTH:,} characters; use .csv or .parquet"
                )
        yield table
