"""Delimited text and workbooks. Arrow parses regular chunks, and `Layout` validates the rest."""

import codecs
import copy
import csv
import io
import itertools
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
lazy from openpyxl import load_workbook
lazy from openpyxl.cell.read_only import ReadOnlyCell

from analysis.files.reading import cells
from analysis.files.reading.columns import match_names
from analysis.files.reading.layout import Layout, Record
from analysis.files.reading.table import (
    SAMPLE_ROWS,
    Batch,
    ReadOptions,
    Table,
    get_block_length,
    raise_ambiguity,
)
from approx.backends.threads import CORES, map_ahead, split_range

DELIMITERS = "\t;|, "
FIRST_BYTES, CHUNK_BYTES, MAX_RECORD_BYTES = 1 << 18, 1 << 22, 1 << 23
PARSER_COUNT = min(CORES, 4)
MAX_ARROW_COLUMNS = 5000
"""Arrow's parser allocates kilobytes for each column."""
GROUPED_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")
QUOTES = {"quoting": "`quotes=True`", "part of the text": "`quotes=False`"}
csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_RECORD_BYTES))


def read_chunks(path: Path, options: ReadOptions) -> Iterator[bytes]:
    """Yield complete records as UTF-8. The first chunk covers any leading comments."""
    encoding = options.encoding.removesuffix("-sig")
    with pa.transcoding_input_stream(pa.OSFile(str(path)), encoding, "utf-8") as stream:
        text, min_lines = stream.read(FIRST_BYTES).removeprefix(codecs.BOM_UTF8), 5
        if b"\0" in text:
            raise UnicodeError
        while more := stream.read(len(text) + 1 if min_lines else CHUNK_BYTES):
            end = text.rfind(b"\n") + 1 or text.rfind(b"\r", 0, -1) + 1
            if len(text) - end > MAX_RECORD_BYTES:
                raise ValueError(f"a line is over the limit of {MAX_RECORD_BYTES:,} bytes")
            quotes, closed = text.count(b'"', 0, end) if b'"' in text else 0, end
            while quotes % 2:
                before = text.rfind(b"\n", 0, text.rfind(b'"', 0, closed)) + 1
                quotes, closed = quotes - text.count(b'"', before, closed), before
            line_count = min_lines and len(re.findall(rb"[\r\n][^#\r\n]", text[:closed]))
            if (closed and line_count >= min_lines) or len(text) > 3 * MAX_RECORD_BYTES:
                yield text[: closed or end]
                text, min_lines = text[closed or end :], 0
            text += more
        yield text


def open_text(path: Path, options: ReadOptions, _cleanup: ExitStack) -> Table:
    start = next(chunks := read_chunks(path, options))
    lines = [line for line in _split_lines(start) if line.strip()]
    lines = [line for line in lines if line[0] != "#"][: 5 * SAMPLE_ROWS] or lines or [""]
    if options.text:
        sep, example = _find_text_header(_split_lines(start), options.text)
    else:
        sep, example = max(DELIMITERS, key=partial(_score_delimiter, lines)), lines[-1]
    # If a space follows every delimiter, it is padding and not cell content.
    is_padded = sep == " " or 0 < example.count(sep) == example.count(f"{sep} ")
    records = partial(_parse_records, sep=sep, is_padded=is_padded, options=options)

    def read_batches(layout: Layout, decimal: str, numeric: Sequence[int]) -> Iterator[Batch]:
        def parse_chunk(chunk: bytes) -> tuple[bytes, list[pa.RecordBatch]]:
            if not _is_regular_chunk(chunk, sep, is_padded, layout):
                return chunk, []
            if len(layout.names) > MAX_ARROW_COLUMNS:
                return chunk, _split_wide_rows(chunk, sep, layout)
            return chunk, _parse_with_arrow(chunk, sep, decimal, layout, numeric)

        # A batch has a cost for each column, so a wide table needs longer chunks.
        groups = itertools.batched(chunks, len(layout.names) // MAX_ARROW_COLUMNS + 1, strict=False)
        line, parsed = 1, map_ahead(parse_chunk, map(b"".join, groups), PARSER_COUNT)
        for chunk, parts in itertools.chain([(start, [])], parsed):
            if parts and line > max([layout.preamble_end, *options.skip]) and not layout.empty_line:
                for part in parts:
                    yield part, np.arange(line, line := line + len(part))
            else:
                yield from layout.read_batches(records(raw := _split_lines(chunk), line))
                line += len(raw)

    return _build_table(records(_split_lines(start), 1), options, read_batches, sep)


def open_workbook(path: Path, options: ReadOptions, cleanup: ExitStack) -> Table:
    book = load_workbook(cleanup.enter_context(path.open("rb")), read_only=True, data_only=True)
    used = [sheet.title for sheet in book.worksheets if any(map(any, sheet.values))]
    if (name := options.sheet or "".join(used)) not in used:
        raise ValueError(f"choose a sheet with `sheet`; those with cells are {used}")

    def read_records() -> Iterator[Record]:
        width = book[name].max_column or 0
        # The size that a workbook declares can be too small, and would cut the table off.
        book[name].reset_dimensions()
        for line, row in enumerate(book[name].rows, 1):
            texts = list(map(_format_cell, row))
            if any(texts) and line not in options.skip:
                has_hash = options.comments is not False and texts[0].startswith("# ")
                width = max(width, len(row))
                yield Record(line, texts + [""] * (width - len(row)), has_hash)

    return _build_table(read_records(), options, lambda x, *_: x.read_batches(read_records()))


def _format_cell(cell: ReadOnlyCell) -> str:
    """A number format of zeros, such as 00000, pads an integer id."""
    if type(cell.value) is int and not cell.number_format.strip("0"):
        return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else str(cell.value)


def _build_table(
    records: Iterator[Record],
    options: ReadOptions,
    batches: Callable[..., Iterator[Batch]],
    sep: str = "",
) -> Table:
    """Build a table. Its decimal mark is a comma beside semicolons, unless the numbers differ."""
    counter = itertools.count()
    first = list(itertools.takewhile(lambda r: r.has_hash or next(counter) < SAMPLE_ROWS, records))
    layout, (default, other) = Layout(first, options), ",." if sep == ";" else ".,"
    empty = pa.record_batch([pa.array([], pa.string())] * len(layout.names), layout.names)
    sample, _ = next(copy.copy(layout).read_batches(first), (empty, None))
    if not len(sample) and not options.text:
        raise ValueError("found a header, but no rows of numbers")
    texts = [x for i in layout.numeric for x in sample[i].to_pylist()]
    texts = list(filter(cells.NUMBER.fullmatch, texts)) if "," in default + "".join(texts) else []
    decimal = options.decimal or max(default, other, key=lambda c: sum(c in x for x in texts))
    marked = [cell for cell in texts if decimal in cell and "," in (default, decimal)]
    if marked and not options.decimal and all(map(GROUPED_THOUSANDS.fullmatch, marked)):
        fixes = {"a decimal": f"`decimal='{decimal}'`", "thousands": "save it ungrouped"}
        raise_ambiguity(marked[0], fixes)
    index = [0] * bool(layout.header and layout.names[0] in ("", "...1", "#"))
    remarks = [f"skipped the title on line {line}" for line in layout.titles[:3]]
    return Table(sample, partial(batches, layout, decimal), "line", decimal, index, False, remarks)


def _split_lines(chunk: bytes) -> list[str]:
    return io.TextIOWrapper(io.BytesIO(chunk), "utf-8").readlines()


def _score_delimiter(lines: list[str], sep: str) -> tuple[bool, float, bool]:
    """Score how well the delimiter `sep` splits `lines` into a header and rows of numbers."""
    spaced = [x.replace("\t", " ").strip() if sep == " " else x for x in lines]
    rows: list[list[str]] = []
    reader = csv.reader(spaced, delimiter=sep, skipinitialspace=True, strict=True)
    with suppress(csv.Error):
        rows.extend(filter(any, reader))
    rows = rows if len(rows) > (len(lines) > 2) else [line.split(sep) for line in spaced]
    filled = [[x for x in row[:200] if not cells.is_missing(x)] or [""] for row in rows]
    shares = [sum(map(cells.is_well_formed, row)) / len(row) for row in filled]
    width = statistics.mode(map(len, reversed(rows)))
    is_headed = any(shares) and any(
        len(r) - width in (0, 1) and not s for r, s in zip(rows, shares[:-1], strict=False)
    )
    # Spaces split any title, so its word count is no evidence of a header.
    is_table = min(shares[len(rows) // 2 :]) == 1 or (is_headed and width > 1 and sep != " ")
    return is_table, sum(shares[-20:]), width > 1


def _find_text_header(lines: list[str], text_column: str) -> tuple[str, str]:
    """Return the delimiter and the header line, which decides it since text may have any."""
    for line in lines[:SAMPLE_ROWS]:
        rows = {sep: [cell.strip(' "\n') for cell in line.split(sep)] for sep in DELIMITERS}
        if matches := [sep for sep, row in rows.items() if match_names(text_column, row)]:
            return max(matches, key=lambda sep: len(rows[sep]) * (sep != " ")), line
    return ",", ""


def _parse_records(
    lines: list[str], first: int, sep: str, is_padded: bool, options: ReadOptions
) -> Iterator[Record]:
    def clean_line(line: int, text: str) -> str:
        if line > first + start:
            return text
        is_comment = options.comments or (options.comments is None and text[1:2] == " ")
        if line in options.skip or (text[0] == "#" and text.count('"') % 2 and is_comment):
            return "\n"
        return text.replace("\t", " ").strip() + "\n" if sep == " " else text

    reader = csv.reader(
        map(clean_line, itertools.count(first), lines),
        delimiter=sep,
        quotechar=None if options.quotes is False else '"',
        skipinitialspace=is_padded,
        strict=not options.quotes,
    )
    start, in_prose = 0, f"{sep} " if options.text and not is_padded else "\0"
    try:
        for row in reader:
            raw, line, start = lines[start : reader.line_num], first + start, reader.line_num
            last = first + start - 1
            # Stray quotes merge lines that each have the delimiters of a whole row.
            row_count = sum(x.count(sep) - x.count(in_prose) == len(row) - 1 > 0 for x in raw)
            if row_count > max(1, 0.6 * len(raw) * bool(options.text)) and not options.quotes:
                raise_ambiguity(f"the quotation marks around lines {line} to {last}", QUOTES)
            if len(row) > 1 or "".join(row).strip():
                has_hash = options.comments is not False and raw[0].lstrip().startswith("#")
                yield Record(line, row, has_hash)
    except csv.Error:
        raise_ambiguity(f"line {first + start} has a quotation mark with no pair; it", QUOTES)


def _is_regular_chunk(chunk: bytes, sep: str, is_padded: bool, layout: Layout) -> bool:
    """Return whether each line is certainly one sample, provided that Arrow can parse it."""
    inside = rb'[^"\r\n%b]' % sep.encode()
    header = layout.header.cells if layout.header else []
    is_numeric_header = header and not any(cells.is_word(header[i]) for i in layout.numeric)
    return not (
        (b"#" in chunk and re.search(rb"(^|[\r\n])[ \t]*#", chunk))
        or (b'"' in chunk and re.search(b'"(?<=%b")%b' % (inside, inside), chunk))
        or (b'"' in chunk and (layout.options.quotes is False or chunk.count(b'"') % 2))
        or (is_padded and (sep != " " or b"\t" in chunk or b"  " in chunk))
        or (is_numeric_header and sep.join(header).encode() in chunk.replace(b'"', b""))
    )


def _split_wide_rows(chunk: bytes, sep: str, layout: Layout) -> list[pa.RecordBatch]:
    """Return the cells as text, or nothing if a line may not be one sample."""
    lines = [line.removesuffix("\n") for line in _split_lines(chunk)]
    header = layout.header and sep.join(layout.header.cells)
    is_regular = b'"' not in chunk and all(
        line.count(sep) == len(layout.names) - 1
        and line.replace(sep, "").strip()
        and line != header
        for line in lines
    )
    blocks = split_range(len(lines) if is_regular else 0, get_block_length(len(layout.names)))
    return [layout.build_batch(pc.split_pattern(lines[rows], sep).values) for rows in blocks]


def _parse_with_arrow(
    chunk: bytes, sep: str, decimal: str, layout: Layout, numeric: Sequence[int]
) -> list[pa.RecordBatch]:
    names, quote = list(map(str, range(len(layout.names)))), b'"' in chunk and '"'
    types = dict.fromkeys(names, pa.string()) | {str(i): pa.float64() for i in numeric}
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(chunk),
            # Arrow's own threads can deadlock on a chunk that does not parse.
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(chunk) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=sep,
                quote_char=quote,
                newlines_in_values=bool(quote),
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=types, null_values=cells.MISSING_NUMBER, decimal_point=decimal
            ),
        )
    except pa.ArrowInvalid:
        return []
    has_joined_lines = quote and len(table) != len(chunk.splitlines())
    may_have_gap = all(table[i].null_count for i in numeric)
    return [] if has_joined_lines or may_have_gap else table.to_batches()
